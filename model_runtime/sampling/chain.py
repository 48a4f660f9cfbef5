"""The table of sampler stages, and the chain that a request's settings select from it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from model_runtime.errors import InvalidRequest
from model_runtime.settings import Settings
from slotwise_kernels.sampling import DRAW_PURPOSE, LOGIT_LIMIT, Chain, Kind, Stage

MAX_STAGES = 32  # stages may repeat, and each can cost every running request a pass over the vocabulary


class _Entry(NamedTuple):
    kind: Kind
    letters: str
    aliases: tuple[str, ...]
    parameters: tuple[str, ...]  # the settings that the backend reads, in its order
    switches: tuple[str, ...]  # the stage runs if one of these settings differs from its default
    enabled: Callable[[Settings], bool] = lambda settings: True  # and if this holds too


_PENALTIES = ("repeat_penalty", "frequency_penalty", "presence_penalty")
_TEMPERATURE = ("temperature", "dynatemp_range", "dynatemp_exponent")
_XTC = ("xtc_probability", "xtc_threshold")
STAGES = {
    "penalties": _Entry(Kind.PENALTIES, "e", (), _PENALTIES, _PENALTIES, lambda s: s.repeat_last_n != 0),
    "dry": _Entry(Kind.DRY, "d", (), (), ("dry_multiplier",), lambda s: s.dry_penalty_last_n != 0),
    "top_n_sigma": _Entry(
        Kind.TOP_N_SIGMA, "sn", (), ("top_n_sigma",), ("top_n_sigma",), lambda s: s.top_n_sigma > 0
    ),
    "temperature": _Entry(Kind.TEMPERATURE, "t", ("temp",), _TEMPERATURE, _TEMPERATURE[:2]),
    "top_k": _Entry(Kind.TOP_K, "k", (), ("top_k",), ("top_k",), lambda s: s.top_k > 0),
    "tfs_z": _Entry(Kind.TFS_Z, "f", ("tfs",), ("tfs_z",), ("tfs_z",)),
    "typ_p": _Entry(Kind.TYP_P, "y", ("typical_p", "typical"), ("typical_p",), ("typical_p",)),
    "top_p": _Entry(Kind.TOP_P, "p", ("nucleus",), ("top_p",), ("top_p",)),
    "min_p": _Entry(Kind.MIN_P, "m", (), ("min_p",), ("min_p",)),
    "xtc": _Entry(Kind.XTC, "x", (), _XTC, _XTC[:1], lambda s: s.xtc_threshold <= 0.5),
}
_BY_NAME = {spelling: name for name, entry in STAGES.items() for spelling in (name, *entry.aliases)}
_BY_LETTER = {letter: name for name, entry in STAGES.items() for letter in entry.letters}
_NEUTRAL = Settings()
_LIKELIEST = Stage(Kind.TOP_K, 1)


def parse_samplers(samplers: Sequence[str] | str) -> tuple[str, ...]:
    """The stages' own names, given a list of names, names joined by `;`, or a string of letters."""
    if isinstance(samplers, str):
        names = [name for name in map(_normalise, samplers.split(";")) if name]
        if len(names) == 1 and names[0] not in _BY_NAME and set(names[0]) <= _BY_LETTER.keys():
            names = [_BY_LETTER[letter] for letter in names[0]]
    elif isinstance(samplers, list | tuple) and all(isinstance(name, str) for name in samplers):
        names = [_normalise(name) for name in samplers]
    else:
        raise InvalidRequest("samplers must be a string or a list of strings", "samplers")
    if len(names) > MAX_STAGES:
        raise InvalidRequest(f"samplers may name at most {MAX_STAGES} stages", "samplers")
    for name in names:
        if name not in _BY_NAME:
            known = ", ".join(f"{known} ({entry.letters[0]})" for known, entry in STAGES.items())
            raise InvalidRequest(f"samplers has no stage {name[:64]!r}; the stages are {known}", "samplers")
    return tuple(_BY_NAME[name] for name in names)


def ineffective_settings(settings: Settings) -> list[str]:
    """Settings that turn on a stage which does not run, because the chain omits it or Mirostat is on."""
    running = ("temperature",) if settings.mirostat else settings.samplers
    ineffective = [
        switch
        for name, entry in STAGES.items()
        if name not in running
        for switch in _switched_on(entry, settings)
    ]
    if settings.temperature == 0:  # greedy works in any chain, but makes a dynamic range meaningless
        ineffective = [name for name in ineffective if name not in _TEMPERATURE]
        ineffective += ["dynatemp_range"] if settings.dynatemp_range else []
    return ineffective


def build_chain(settings: Settings) -> Chain:
    """The stages that do something, as data for a backend."""
    stages: list[Stage] = []
    for name in ("temperature",) if settings.mirostat else settings.samplers:
        entry = STAGES[name]
        if name == "temperature" and settings.temperature == 0:
            break
        if _switched_on(entry, settings):
            stage = Stage(entry.kind, *(bounded(getattr(settings, key)) for key in entry.parameters))
            if entry.kind == Kind.XTC:
                earlier = sum(other.kind == Kind.XTC for other in stages)
                stage = stage._replace(third=DRAW_PURPOSE + 1 + earlier)
            stages.append(stage)
    if settings.temperature == 0:
        stages.append(_LIKELIEST)
    if settings.mirostat:
        kind = Kind.MIROSTAT_1 if settings.mirostat == 1 else Kind.MIROSTAT_2
        stages.append(Stage(kind, bounded(settings.mirostat_tau), bounded(settings.mirostat_eta)))
    min_keep = min(max(settings.min_keep, 1), 2**30)
    return Chain(tuple(stages), min_keep, settings.top_logprobs, settings.post_sampling_probs)


def bounded(value: float) -> float:
    """Clamp to LOGIT_LIMIT. Larger values would act no differently, and could overflow in a backend."""
    return float(min(max(value, -LOGIT_LIMIT), LOGIT_LIMIT))


def _normalise(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _switched_on(entry: _Entry, settings: Settings) -> list[str]:
    changed = [name for name in entry.switches if getattr(settings, name) != getattr(_NEUTRAL, name)]
    return changed if changed and entry.enabled(settings) else []
