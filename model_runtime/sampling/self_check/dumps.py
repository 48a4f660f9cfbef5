"""A faulty draw as a file: safetensors, whose `slotwise` metadata entry holds all but the arrays as JSON."""

import json
import math
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from slotwise_kernels.sampling import LOGIT_LIMIT, Chain, Draw, Drawn, Edits, Kind, Stage

VERSION = 1
MAX_DUMPS = 16  # in one folder, whichever replicas wrote them

_PREFIX, _SUFFIX = "sampler-fault-", ".safetensors"
_EDITS = ("bias", "seen", "repeats")
_SCALARS = ("seed", "choice", "position", "mirostat_mu", "scored_token")


class BadDump(ValueError):
    """The message is one line that names the file and the cause."""


@dataclass(frozen=True, slots=True)
class Fault:
    logits: NDArray[np.float32]  # [vocab]
    draw: Draw
    drawn: Drawn  # by the fused sampler
    reason: str


def save_fault(fault: Fault, folder: Path) -> Path | None:
    """Returns None if the folder holds MAX_DUMPS already. Only its owner may read the file."""
    folder.mkdir(parents=True, exist_ok=True)
    if len(list(folder.glob(f"{_PREFIX}*{_SUFFIX}"))) >= MAX_DUMPS:
        return None
    draw = fault.draw
    arrays: dict[str, NDArray[Any]] = {"logits": np.ascontiguousarray(fault.logits)}
    if draw.mask is not None:
        arrays["mask"] = np.frombuffer(draw.mask, np.uint8)
    for name in _EDITS:
        if (edits := getattr(draw, name)) is not None:
            arrays[f"{name}.tokens"], arrays[f"{name}.values"] = edits
    stages = [[stage.kind.name.lower(), *stage[1:]] for stage in draw.chain.stages]
    description = {
        "version": VERSION,
        "reason": fault.reason,
        "draw": {name: getattr(draw, name) for name in _SCALARS},
        "chain": asdict(draw.chain) | {"stages": stages},
        "drawn": asdict(fault.drawn),
    }
    descriptor, path = tempfile.mkstemp(_SUFFIX, _PREFIX, folder)
    with os.fdopen(descriptor, "wb") as file:
        file.write(save(arrays, {"slotwise": json.dumps(description)}))
    return Path(path)


def load_fault(path: Path) -> Fault:
    try:
        with safe_open(path, "np") as file:
            description = json.loads(file.metadata()["slotwise"])
            if (version := description["version"]) != VERSION:
                raise BadDump(f"{path} has version {version}, and this Slotwise reads version {VERSION}")
            return _fault(description, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except BadDump:
        raise
    except OSError as error:
        raise BadDump(f"cannot read {path}: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadDump(f"{path} is not a sampler dump, or is damaged: {error!r}") from error


def _fault(description: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Fault:
    chain, drawn = description["chain"], description["drawn"]
    stages = tuple(Stage(Kind[name.upper()], *map(float, values)) for name, *values in chain["stages"])
    scalars = {name: description["draw"][name] for name in _SCALARS}
    draw = Draw(chain=Chain(**chain | {"stages": stages}), **scalars)
    if "mask" in arrays:
        draw.mask = arrays["mask"].tobytes()
    for name in _EDITS:
        if f"{name}.tokens" in arrays:
            tokens, values = arrays[f"{name}.tokens"], arrays[f"{name}.values"]
            setattr(draw, name, Edits(tokens.astype(np.int32), values.astype(np.float32)))
    logits = arrays["logits"].astype(np.float32)
    _check(logits, draw)
    top = tuple((token, logprob) for token, logprob in drawn["top"])
    return Fault(logits, draw, Drawn(**drawn | {"top": top}), description["reason"])


def _check(logits: NDArray[np.float32], draw: Draw) -> None:
    """Validate a loaded draw: a dump may come from anybody, and the kernels do not check bounds."""
    size, chain = logits.size, draw.chain
    edits = [edits for name in _EDITS if (edits := getattr(draw, name)) is not None]
    kinds = [stage.kind for stage in chain.stages]
    mirostat = bool(kinds) and kinds[-1] >= Kind.MIROSTAT_1
    counts = [draw.choice, draw.position, draw.scored_token or 0, chain.top_logprobs or 0, chain.min_keep - 1]
    demands = {
        "logits": logits.ndim == 1 and size > 0,
        "mask": draw.mask is None or len(draw.mask) == 4 * -(-size // 32),
        "edits": all(t.shape == v.shape == (t.size,) and ((t >= 0) & (t < size)).all() for t, v in edits),
        "seed": type(draw.seed) is int and 0 <= draw.seed < 2**64,
        "counts": all(type(count) is int and 0 <= count < 2**31 - 1 for count in counts)
        and max(draw.scored_token or 0, (chain.top_logprobs or 0) - 21) < size,
        "stages": all(map(_in_range, chain.stages)) and max(kinds[:-1], default=0) < Kind.MIROSTAT_1,
        "mirostat_mu": math.isfinite(draw.mirostat_mu) if draw.mirostat_mu is not None else not mirostat,
    }
    if wrong := [name for name, met in demands.items() if not met]:
        raise ValueError(f"invalid {wrong[0]}")


def _in_range(stage: Stage) -> bool:
    if not all(abs(value) <= LOGIT_LIMIT for value in stage[1:]):
        return False
    if stage.kind == Kind.PENALTIES:
        return stage.first > 0
    least = {Kind.TOP_K: 1, Kind.MIN_P: math.ulp(0)}.get(stage.kind, 0)
    return stage.first >= least and min(stage[2:]) >= 0
