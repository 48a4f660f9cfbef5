"""Spots output that has become a cycle."""

from array import array
from collections.abc import Sequence

REPEATS = 4
# How many of the latest tokens must be one cycle throughout. A longer span catches longer cycles.
SPANS = (128, 256, 512, 1024, 2048, 4096)
# Tables and arrays can repeat exactly for a while, and the model ends them itself if their start is still
# in its window. So the short spans apply only in small windows.
SHORTEST_SPAN_IN_A_LARGE_WINDOW = 512
CHECKS_PER_SPAN = 16
CHECK_INTERVAL = SPANS[0] // CHECKS_PER_SPAN
_PROBE_TOKENS = 8


def ends_in_cycle(tokens: Sequence[int], num_output: int, n_ctx: int) -> bool:
    """Whether the last `num_output` tokens end in one exact cycle, repeated at least four times.

    To be asked whenever `num_output` is a multiple of CHECK_INTERVAL. A span is searched in linear time,
    sixteen times in its length, so that the cost for each token is constant. The answer depends on the
    tokens alone, and so is the same after a failover.
    """
    shortest = min(n_ctx, SHORTEST_SPAN_IN_A_LARGE_WINDOW)
    for span in SPANS:
        if span > num_output or num_output % (span // CHECKS_PER_SPAN):
            break
        if span >= shortest and _end_recurs(tokens, span // REPEATS):
            tail = array("I", tokens[-span:]).tobytes()
            period = tail.find(tail[: -len(tail) // REPEATS], 1)
            if period > 0 and tail[period:] == tail[:-period]:
                return True
    return False


def _end_recurs(tokens: Sequence[int], distance: int) -> bool:
    """Whether the last few tokens also occur up to `distance` earlier: a quick way to rule out a cycle."""
    recent = array("I", tokens[-distance - _PROBE_TOKENS :]).tobytes()
    return recent.find(recent[-4 * _PROBE_TOKENS :]) < 4 * distance
