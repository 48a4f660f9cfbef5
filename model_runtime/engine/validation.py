"""Refuses a request that could never run, before it reaches the engine's thread."""

from collections.abc import Collection, Sequence

from model_runtime.context import check_prompt_fits, reach
from model_runtime.engine.core import EngineConfig
from model_runtime.errors import InvalidRequest
from model_runtime.request import GenerationRequest


def validate(
    request: GenerationRequest, config: EngineConfig, vocab_size: int, adapters: Collection[str]
) -> None:
    """The pool holds at least one window, so whatever fits the window can be served."""
    policy = request.context
    if not request.prompt:
        raise InvalidRequest("The prompt has no tokens", "prompt")
    _check_tokens(request.prompt, vocab_size, "prompt")
    for resume in request.resume:
        _check_tokens(resume.tokens, vocab_size, "resume")
    if request.max_tokens < 0:
        raise InvalidRequest(f"max_tokens must be at least 0, not {request.max_tokens}", "max_tokens")
    if policy.n_ctx > config.window:
        raise InvalidRequest(
            f"n_ctx {policy.n_ctx} exceeds this replica's window of {config.window}", "n_ctx"
        )
    if policy.n_ctx > (longest := reach(config.trained_tokens, policy.group, policy.neighbours)):
        raise InvalidRequest(
            f"The model was trained on {config.trained_tokens} tokens, and with these grp_attn_n and "
            f"grp_attn_w it reaches {longest}, not {policy.n_ctx}. Raise grp_attn_n, or lower n_ctx.",
            "grp_attn_n",
        )
    check_prompt_fits(policy, len(request.prompt))
    if request.pictures:
        if (pictures := config.pictures) is None:
            problem = (
                "This model's vision tower did not load, so it takes text only. The server's log tells why."
            )
            raise InvalidRequest(problem, request.pictures[0].place, "unsupported_content")
        if policy.group > 1 and (pictures.axes or pictures.both_ways):
            raise InvalidRequest(
                "This model cannot take pictures with Self-Extend; set grp_attn_n to 1", "grp_attn_n"
            )
    if request.adapter is not None and request.adapter not in adapters:
        raise InvalidRequest(f"There is no adapter {request.adapter!r}", "model", "model_not_found")


def _check_tokens(tokens: Sequence[int], vocab_size: int, field: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise InvalidRequest(f"Token id {token} is outside the vocabulary of {vocab_size} tokens", field)
