"""A request's window: which tokens it drops, and when."""

from dataclasses import dataclass

from model_runtime.errors import InvalidRequest
from model_runtime.settings import Settings

MIN_WINDOW = 8
# Models use the first few tokens as attention sinks; if a shift drops them, quality collapses.
ANCHOR_TOKENS = 4


@dataclass(frozen=True, slots=True)
class ContextPolicy:
    """A request's clamped window settings. Shifts depend on position alone, so recomputed keys are equal."""

    n_ctx: int
    n_keep: int
    n_discard: int
    shift: bool = True
    group: int = 1  # Self-Extend's G
    neighbours: int = 0  # Self-Extend's w; 0 when G is 1
    long_prompts: bool = False  # a prompt may be longer than the window, and is then read through the shifts

    def shifts(self, position: int) -> int:
        """How many shifts precede the query at `position`."""
        return 0 if position < self.n_ctx else (position - self.n_ctx) // self.n_discard + 1

    def output_shifts(self, prompt_tokens: int, output_tokens: int) -> int:
        """Those after the prompt. The last token is drawn but never evaluated."""
        return max(self.shifts(prompt_tokens + output_tokens - 2) - self.shifts(prompt_tokens - 1), 0)

    def dropped(self, position: int) -> int:
        return self.shifts(position) * self.n_discard

    def next_shift(self, position: int) -> int:
        """The first position after `position` that has dropped more."""
        return self.n_ctx + self.dropped(position)


def resolve_context(
    settings: Settings, window: int, prompt_tokens: int, default_keep: int = ANCHOR_TOKENS
) -> tuple[ContextPolicy, dict[str, int]]:
    """The policy in force within the server's `window`, and each given value that had to change for it.

    It does not check the prompt's length, since truncation needs the policy first; `check_prompt_fits` does.
    """
    adjusted: dict[str, int] = {}

    def clamp(name: str, asked: int | None, default: int, low: int, high: int) -> int:
        value = min(max(default if asked is None else asked, low), high)
        if asked is not None and value != asked:
            adjusted[name] = value
        return value

    if settings.n_ctx is not None and settings.n_ctx < MIN_WINDOW:
        raise InvalidRequest(f"n_ctx must be at least {MIN_WINDOW}, not {settings.n_ctx}", "n_ctx")
    n_ctx = clamp("n_ctx", settings.n_ctx, window, MIN_WINDOW, window)
    keep = prompt_tokens if settings.n_keep == -1 else settings.n_keep
    n_keep = clamp("n_keep", keep, default_keep, min(ANCHOR_TOKENS, n_ctx // 4), 3 * n_ctx // 4)
    room = n_ctx - n_keep
    n_discard = clamp("n_discard", settings.n_discard or None, room // 8, 1, room // 2)

    long_prompts = settings.truncation == "shift" and settings.context_shift
    group = settings.grp_attn_n
    if group <= 1:
        return ContextPolicy(
            n_ctx, n_keep, n_discard, settings.context_shift, long_prompts=long_prompts
        ), adjusted
    largest_group = room // 2 if settings.context_shift else n_ctx
    if group > largest_group:
        raise InvalidRequest(
            f"grp_attn_n {group} leaves no room in a window of {n_ctx} that keeps {n_keep} tokens; "
            f"it can be at most {largest_group}",
            "grp_attn_n",
        )
    if settings.context_shift and n_discard % group:
        n_discard = adjusted["n_discard"] = max(group, n_discard - n_discard % group)
    # A neighbour window beyond n_ctx changes nothing. Clamping the default value is not reported.
    neighbours = min(max(settings.grp_attn_w, 1), n_ctx)
    if settings.grp_attn_w not in (neighbours, Settings().grp_attn_w):
        adjusted["grp_attn_w"] = neighbours
    return ContextPolicy(
        n_ctx, n_keep, n_discard, settings.context_shift, group, neighbours, long_prompts
    ), adjusted


def check_prompt_fits(policy: ContextPolicy, prompt_tokens: int) -> None:
    if prompt_tokens > policy.n_ctx and not policy.long_prompts:
        raise InvalidRequest(
            f"The prompt has {prompt_tokens} tokens, but the context window holds {policy.n_ctx}. "
            'Shorten it, or set truncation to "shift" or "auto".',
            "prompt",
            "context_length_exceeded",
        )


def reach(trained_tokens: int, group: int, neighbours: int) -> int:
    """The longest window in which Self-Extend shows the model no distance beyond those it was trained on."""
    return max(trained_tokens, (trained_tokens - neighbours) * group + neighbours)
