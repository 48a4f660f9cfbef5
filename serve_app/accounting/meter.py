"""What one request asks of its budgets, and what their grants allow it. This does no I/O."""

import secrets
from bisect import bisect_left
from collections.abc import Callable
from typing import Literal

from model_runtime.request import Share
from serve_app.accounting.budgets import NOTHING, PARTS, Amount, Ask, Grant, budgets_of, key_id_of
from serve_app.accounting.usage import Usage
from serve_app.config.price import Price

SLICE_TOKENS = 256  # the least output that is asked for at a time
_SLICE_S = 4.0  # a fast request asks for this much of its output at a time


class Meter:
    """One try of a request on one replica. Its grants cover the whole record, with the earlier tries' part.

    `most_output` and the counts `allowed` and `drawn` are of this try's output, over all choices.
    """

    def __init__(
        self,
        request_id: str,
        share: Share,
        price: Price | None,
        deadline: float,
        *,
        prompt_tokens: int,
        most_output: int = 0,
        cached_tokens: int | None = None,
        earlier_output: int = 0,
        failovers: int = 0,
    ) -> None:
        self.tenant, self.deadline = share.tenant, deadline
        self.cached_tokens = cached_tokens  # None until the engine has looked
        self.prompt_allowance = prompt_tokens  # the most that may be computed
        self.prompt_refusal: Grant | None = None  # the answer that lowered it
        self.allowed = self.drawn = self.asks = 0
        self.scarce = False  # a budget is running out, so that grants are smaller than what is asked
        self.ask_again_at = 0  # the value of `drawn` at which half of the last grant is used
        self._request_id, self._share, self._price = request_id, share, price or Price()
        self._prompt_tokens, self._most_output = prompt_tokens, most_output
        self._earlier_output, self._failovers = earlier_output, failovers
        self._holder = secrets.token_hex(12)
        self._granted = False
        self._wanted = 0  # the output that the last ask was for
        self._measured: tuple[float, int] | None = None  # the time of the last ask, and `drawn` then

    @property
    def needs_cache(self) -> bool:
        """The grant covers the prompt only if enough of it is in the cache."""
        return self.prompt_allowance < self._prompt_tokens

    @property
    def wants_more(self) -> bool:
        return self.allowed < self._most_output

    def ask(self, now: float) -> Ask:
        """Ask for a slice beyond what has been drawn. `now` is on any steady clock."""
        then, drawn_then = self._measured or (now, 0)
        self._measured = (now, self.drawn)
        rate = (self.drawn - drawn_then) / max(now - then, _SLICE_S / 4)
        ahead = max(SLICE_TOKENS, int(rate * _SLICE_S))
        if self.scarce and self.drawn < self.ask_again_at:
            ahead = 0  # it only renews its hold, and leaves the rest to requests that need it sooner
        self._wanted = max(self.allowed, min(self.drawn + ahead, self._most_output))
        keep = self._bill(self.allowed) if self._granted else NOTHING
        spent = NOTHING if self.cached_tokens is None else self._bill(self.drawn)
        return self._ask(
            keep, self._bill(min(self.allowed + 1, self._wanted)), self._bill(self._wanted), spent
        )

    def last_ask(self, usage: Usage | None) -> Ask:
        """Shrink the hold to the request's record, or without one to what the ingress may have received."""
        if usage:
            cost = self._price.cost(usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
            billed = Amount(usage.prompt_tokens + usage.output_tokens, cost)
        else:
            billed = self._bill(self.drawn) if self.drawn else NOTHING
        return self._ask(billed, billed, billed, billed)

    def accept(self, grant: Grant) -> bool:
        """Raise `allowed` by the answer to the last ask. False if that was refused."""
        self.scarce |= not grant.room.covers(self._bill(self._wanted) * PARTS)
        if (amount := grant.amount) is None:
            return False
        self._granted = True
        allowed = _largest(self.allowed, self._wanted, lambda tokens: amount.covers(self._bill(tokens)))
        if allowed > self.allowed:
            self.allowed, self.ask_again_at = allowed, (self.drawn + allowed + 1) // 2
        return True

    def may_get_more(self, refusal: Grant) -> bool:
        """Whether other requests hold enough for the next token, and might give it back."""
        return refusal.room_later.covers(self._bill(min(self.allowed + 1, self._most_output)))

    def after_refusal(self, refusal: Grant, *, patient: bool) -> Literal["wait", "ask again", "give up"]:
        """What to do when the first grant is refused. Cache hits are free, so less than the prompt may do."""
        self.prompt_allowance, self.prompt_refusal = self._prompt_tokens, None
        if self.may_get_more(refusal):
            return "wait"
        first = min(1, self._most_output)
        least = self._bill(first, computed=1)  # a prompt's last token never comes from the cache
        if self.cached_tokens is not None or not refusal.room_later.covers(least):
            return "give up"
        if not refusal.room.covers(least) or (patient and refusal.room != refusal.room_later):
            return "wait"
        self.prompt_allowance = _largest(
            1, self._prompt_tokens, lambda computed: refusal.room.covers(self._bill(first, computed))
        )
        self.prompt_refusal = refusal
        return "ask again"

    def _bill(self, output: int, computed: int | None = None) -> Amount:
        """The most that the record can hold once this try has drawn `output` tokens."""
        prompt, output = self._prompt_tokens, self._earlier_output + output
        if self.cached_tokens is not None:
            fewest = computed = prompt - min(self.cached_tokens, prompt)
        else:
            fewest, computed = 0, computed or self.prompt_allowance
        # Both ends are priced, since nothing forbids a cached token to cost more than a computed one.
        cost = max(self._price.cost(tokens, prompt - tokens, output) for tokens in (fewest, computed))
        return Amount(computed + output, cost)

    def _ask(self, keep: Amount, need: Amount, want: Amount, spent: Amount) -> Ask:
        self.asks += 1
        return Ask(
            holder=self._holder,
            number=self.asks,
            request_id=self._request_id,
            failovers=self._failovers,
            tenant=self.tenant,
            key_id=key_id_of(self._share),
            budgets=budgets_of(self._share),
            deadline=self.deadline,
            keep=keep,
            need=need,
            want=want,
            spent=spent,
        )


def _largest(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `high` that fits, given that `low` does."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not fits(number))
