"""Find the request that kills replicas, and spare those that were merely beside it.

A request that was on a lost replica is a suspect until it has got past the place where it was, since a seed
makes a poisoned request fail at the same place again. It is blamed only if a further replica is lost while
it is the only suspect running. Suspects that lose a second replica together then resume one at a time.
"""

import asyncio
import time

CLEARING_TOKENS = 32  # more than a replica has generated but not yet sent
TURN_S = 5.0  # the longest that a suspect keeps the next one waiting; four times as long after each loss
MAX_LOSSES = 6  # of any request, in case no trial singles it out


class Suspects:
    """What one ingress's requests to one model share."""

    def __init__(self) -> None:
        self.running: set[Suspicion] = set()
        self.turn = asyncio.Lock()


class Suspicion:
    """The evidence against one request. Each attempt lies between `begin` and `end`."""

    def __init__(self, suspects: Suspects) -> None:
        self._suspects = suspects
        self._lost: set[str] = set()
        self._strikes = 0  # replicas lost since it was last cleared
        self._new_tokens = 0  # since the last loss
        self._accompanied = False
        self._has_turn = False
        self._turn_timer: asyncio.TimerHandle | None = None

    async def begin(self, deadline: float) -> bool:
        """Wait for this request's turn, if it needs one. False if the Unix time `deadline` comes first."""
        if self._strikes > 1:
            try:
                async with asyncio.timeout(deadline - time.time()):
                    self._has_turn = await self._suspects.turn.acquire()
            except TimeoutError:
                return False
        if self._strikes:
            self._accompanied = False
            self._suspects.running.add(self)
        return True

    def advance(self, tokens: int) -> None:
        """Note a message from the replica. A turn is timed from the first, as a replica may have to start."""
        if not self._strikes:
            return
        self._new_tokens += tokens
        if self._new_tokens >= CLEARING_TOKENS:
            self._strikes = 0
            self.end()
        elif self._has_turn and self._turn_timer is None:
            turn_s = TURN_S * 4 ** (self._strikes - 2)
            self._turn_timer = asyncio.get_running_loop().call_later(turn_s, self._pass_turn)

    def is_to_blame(self, replica: str | None) -> bool:
        """Note the loss of `replica`, which is None if it had not taken the request up."""
        if replica is None or replica in self._lost:  # one that is lost twice was only silent
            return False
        running = self._suspects.running
        if self in running and len(running) > 1:
            for suspect in running:  # they learn of the loss one by one, and the last is not alone for that
                suspect._accompanied = True
        alone = self in running and not self._accompanied
        self._lost.add(replica)
        self._strikes += 1
        advanced, self._new_tokens = self._new_tokens > 0, 0
        return (alone and (self._strikes > 2 or not advanced)) or len(self._lost) >= MAX_LOSSES

    def end(self) -> None:
        self._suspects.running.discard(self)
        self._pass_turn()

    def _pass_turn(self) -> None:
        if self._turn_timer:
            self._turn_timer.cancel()
        if self._has_turn:
            self._suspects.turn.release()
        self._has_turn, self._turn_timer = False, None
