"""`slotwise check MODEL`: say whether a model is supported and what it needs, without its weights."""

from pathlib import Path

from model_runtime.models.checkpoint import is_gguf, resolve_description
from model_runtime.models.files import read_json
from model_runtime.models.kind import ModelKind, checkpoint_kind
from model_runtime.models.loading import describe_checkpoint, open_checkpoint
from model_runtime.models.quantized.schemes import schemes_of
from model_runtime.startup.footprint import cache_bytes, count_weights
from serve_app.cli.remote import printable
from serve_app.generation.chat.model_files import tool_format
from slotwise_kernels.cpu.sections import packed_bytes
from slotwise_kernels.layers.spec import DecoderSpec, WeightFormat
from slotwise_kernels.layers.splitting import possible_splits

_FORMATS: tuple[WeightFormat, ...] = ("int4", "int8", "bf16")
_USUAL_TOKENS = 4096


def check_model(model: str, revision: str | None) -> int:
    """Raises StartError with the reason if it is not supported."""
    path = resolve_description(model, revision)
    if (kind := checkpoint_kind(path)) is not ModelKind.GENERATING:
        print(f"{model}: {kind.noun}, which runs in float32 and is checked only when it starts")
        return 0
    spec = describe_checkpoint(path)
    facts = _facts(spec, path)
    print(f"{model}: a supported {spec.family} model, with {count_weights(spec) / 1e9:,.2f} billion weights")
    for name, text in facts.items():
        print(f"  {name:9}{printable(text)}")
    return 0


def _facts(spec: DecoderSpec, path: Path) -> dict[str, str]:
    cache, widest = cache_bytes(spec), max(kind.window for kind in spec.kinds)

    def request(tokens: int) -> str:
        size = tokens * cache.per_token + min(tokens, widest) * cache.per_sliding_token + cache.per_request
        return f"{_size(size)} for a request of {tokens:,} tokens"

    lengths = sorted({min(_USUAL_TOKENS, spec.trained_tokens), spec.trained_tokens})
    sizes = [f"{_size(packed_bytes(spec, each))} in {each}" for each in _FORMATS]
    return {
        "Weights": ", ".join(_published(path) + sizes),
        "Context": f"{spec.trained_tokens:,} tokens",
        "Cache": ", ".join(map(request, lengths)),
        "Ranks": ", ".join(map(str, possible_splits(spec))),
        "Tools": tool_format(path),
    }


def _published(path: Path) -> list[str]:
    """What a quantized model takes by default. A config tells the scheme, but not which modules have it."""
    if not is_gguf(path):
        return [f"published as {scheme}" for scheme in schemes_of(read_json(path / "config.json"))[:1]]
    checkpoint = open_checkpoint(path)
    return [f"{_size(checkpoint.weights.stored_bytes)} as published"] * checkpoint.is_quantized


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.1f} GB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:,.1f} MB"
