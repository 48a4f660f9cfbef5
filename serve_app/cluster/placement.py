"""Which replica should take a request, and when queued requests should move to another."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from model_runtime.request import GenerationRequest

MIN_PREFIX_TOKENS = 16
REMEMBERED_PREFIXES = 65536
_LONG_QUEUE = 3  # requests for each slot
ADVERTISED_CONVERSATIONS = 1024  # by each replica


@dataclass(frozen=True, slots=True)
class Candidate:
    replica: str
    requests: int  # running and waiting
    slots: int
    queued: int = 0  # requests that have waited for a while, and could move
    flex: int = 0  # of `requests`
    conversations: Mapping[int, int] = field(default_factory=dict)  # see `Conversations`

    def without_flex(self) -> "Candidate":
        """Its load as a request that is not flex finds it, since flex work makes way."""
        return replace(self, requests=max(self.requests - self.flex, 0), flex=0)


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt over the window. Its first window names it, since no later turn changes that."""

    key: int
    num_tokens: int


Affinity = tuple[int, ...] | Conversation


class Conversations(OrderedDict[int, int]):
    """The length of each conversation that a replica has served of late. It tells every ingress of them."""

    def note(self, conversation: Conversation) -> None:
        self[conversation.key] = conversation.num_tokens
        self.move_to_end(conversation.key)
        if len(self) > ADVERTISED_CONVERSATIONS:
            self.popitem(last=False)


def prefix_keys(request: GenerationRequest) -> Affinity:
    """Hashes of ever longer prefixes of the prompt, within its cache scope; equal in every process."""
    if not request.settings.cache_prompt:
        return ()
    key = _digest(request.share.tenant, request.settings.cache_salt, request.adapter)
    if len(request.prompt) > request.context.n_ctx:
        return Conversation(hash((key, request.prompt[: request.context.n_ctx])), len(request.prompt))
    keys = []
    for start, end in _spans(len(request.prompt)):
        key = hash((key, request.prompt[start:end]))  # hashes of integers are not salted
        keys.append(key)
    return tuple(keys)


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _spans(length: int) -> Iterator[tuple[int, int]]:
    """Spans grow with position, so a prompt of 128,000 tokens has about 120."""
    start = 0
    while (end := start + max(MIN_PREFIX_TOKENS, start // 16)) <= length:
        yield start, end
        start = end


class Placement:
    """Prefers the replica to which this ingress last sent a prefix, unless that one is too busy."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, str] = OrderedDict()

    def rank(self, keys: Affinity, candidates: Sequence[Candidate], *, flex: bool = False) -> list[str]:
        """Replicas, the best first."""
        if not flex:
            candidates = [item.without_flex() if item.flex else item for item in candidates]
        ranked = sorted(candidates, key=lambda item: item.requests / item.slots)
        if keys and ranked:
            if isinstance(keys, Conversation):
                preferred = _holder_of(keys, ranked)
                # Elsewhere it would be read again from its start, so only a long queue drives it away.
                stays = (
                    preferred.requests < _LONG_QUEUE * preferred.slots
                    or ranked[0].requests >= ranked[0].slots
                )
            else:
                preferred = self._preferred(keys, ranked)
                stays = _worth_the_wait(preferred, idlest=ranked[0])
            if stays:
                ranked.remove(preferred)
                ranked.insert(0, preferred)
        return [item.replica for item in ranked]

    def remember(self, keys: Affinity, replica: str) -> None:
        for key in () if isinstance(keys, Conversation) else keys:
            self._holders[key] = replica
            self._holders.move_to_end(key)
        while len(self._holders) > REMEMBERED_PREFIXES:
            self._holders.popitem(last=False)

    def _preferred(self, keys: Sequence[int], candidates: Sequence[Candidate]) -> Candidate:
        by_name = {item.replica: item for item in candidates}
        for key in reversed(keys):
            if holder := by_name.get(self._holders.get(key, "")):
                return holder
        # Rendezvous hashing: ingresses that have not seen this prefix agree on its replica without talking.
        return max(candidates, key=lambda item: _digest(keys[0], item.replica))


def _holder_of(conversation: Conversation, candidates: Sequence[Candidate]) -> Candidate:
    """The replica that has seen most of it, or else one by rendezvous hashing.

    All ingresses agree on both.
    """
    key = conversation.key
    return max(candidates, key=lambda item: (item.conversations.get(key, 0), _digest(key, item.replica)))


def _worth_the_wait(preferred: Candidate, idlest: Candidate) -> bool:
    """Give up a cache hit rather than queue while another replica has room, or join a far larger batch."""
    if preferred.requests >= preferred.slots and idlest.requests < idlest.slots:
        return False
    return preferred.requests - idlest.requests <= max(1, preferred.slots // 4)


def rebalance(candidates: Sequence[Candidate]) -> dict[str, int]:
    """How many requests each replica should keep, of those that have a queue while another has room.

    Each keeps the mean, since filling only the free slots would leave them idle again at once. Flex
    requests neither count nor move.
    """
    candidates = [item.without_flex() for item in candidates]
    with_room = [item.requests for item in candidates if item.requests < item.slots and not item.queued]
    if not with_room:
        return {}
    keep = math.ceil(sum(item.requests for item in candidates) / len(candidates))
    keep = max(keep, min(with_room) + 1)
    return {item.replica: keep for item in candidates if item.queued and item.requests > keep}
