"""The engine's input and output: a `GenerationRequest`, and a stream of `Delta` for each of its choices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from model_runtime.context import ContextPolicy
from model_runtime.settings import Settings
from model_runtime.status import TenantWork
from model_runtime.text.thought import ThoughtMarkers

# Limits on requests that hold no slot, on each replica.
MAX_WAITING_PER_TENANT = 256
MAX_WAITING = 1024

StopReason = Literal[
    "eos", "stop", "max_tokens", "context_full", "max_shifts", "shift_loop", "repetition", "budget",
    "timeout", "cancelled", "error",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Share:
    """A tenant, as the scheduler and the cache know it."""

    tenant: str = "default"
    weight: float = 1.0
    max_slots: int | None = None


@dataclass(frozen=True, slots=True)
class Resume:
    """How far one choice has come; enough to continue it on any replica."""

    choice: int
    tokens: tuple[int, ...] = ()
    mirostat_mu: float | None = None
    characters_sent: int = 0


@dataclass(frozen=True, slots=True)
class ThinkingLimit:
    """Once the output's thought has `budget` tokens, `closing_tokens` come next."""

    markers: ThoughtMarkers
    budget: int
    closing_tokens: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Picture:
    """A file, and the tokens of the prompt that stand for its embeddings."""

    data: bytes = field(repr=False)
    digest: bytes  # of the file and the options
    place: str  # in the request as it was sent, for errors
    runs: tuple[range, ...]  # of positions
    options: Mapping[str, Any]  # for the image processor
    grid: tuple[int, int] | None = None  # the embeddings' rows and columns, where positions have axes

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def end(self) -> int:
        return self.runs[-1].stop

    @property
    def rows(self) -> int:
        return sum(map(len, self.runs))


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """One prompt, and `settings.n` choices for it."""

    request_id: str
    prompt: tuple[int, ...]
    settings: Settings
    context: ContextPolicy
    seed: int  # from 0 below 2**64
    max_tokens: int  # the cap in force; `settings.max_tokens` is None if the sender named none
    deadline: float  # Unix time, since it may cross machines
    share: Share = Share()
    priority: int = 0  # orders the requests of one tenant, lowest first
    flex: bool = False  # it runs only on capacity that no other request wants
    # The output tokens that it may draw here, over all choices, until `Engine.allow` adds more. None is any.
    allowance: int | None = None
    # The prompt tokens that it may be charged for. Unless the rest are in the cache, it ends with "budget".
    prompt_allowance: int | None = None
    # These three are only for the usage record.
    key_name: str | None = None
    user: str | None = None
    client_request_id: str | None = None
    adapter: str | None = None
    pictures: tuple[Picture, ...] = ()  # in the order of the prompt
    prompt_logprobs: bool = False
    visible_tokens: frozenset[int] = frozenset()  # control tokens to keep in the text, such as <tool_call>
    thinking_limit: ThinkingLimit | None = None
    checkpoints: tuple[int, ...] = ()  # positions at which a later prompt is likely to part from this one
    prefill: str = ""  # the prompt's end, if it is the answer's beginning; a grammar goes on from there
    resume: tuple[Resume, ...] = ()  # if not empty, only these choices run


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Finish:
    """Why a choice ended, and what it took."""

    reason: StopReason
    stop_text: str | None = None
    error: str | None = None
    replica_failed: bool = False  # the error is the engine's, so another replica may resume this choice
    no_token_left: bool = False  # the error is the sender's: the settings together ban every token
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0  # resumed ones included
    shifts: int = 0
    dropped_tokens: int = 0
    preemptions: int = 0  # on this replica
    failovers: int = 0  # of its request
    queue_s: float = 0.0
    prompt_s: float = 0.0
    output_s: float = 0.0
    device_seconds: float = 0.0  # this choice's share of the time of this engine's steps
    # The work that this engine did for it, without recomputation. Only one choice carries the prompt's.
    work: TenantWork = field(default_factory=TenantWork)
    replica: str = ""


# Not frozen: one is made for every token, and a frozen dataclass takes four times as long to make.
@dataclass(slots=True)
class Delta:
    """One choice's new output. Text is held back while it could be half a character or a stop string."""

    choice: int
    text: str = ""
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()  # one for each token, if asked for
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # of prompt[1:], once, in choice 0's first delta
    mirostat_mu: float | None = None
    finish: Finish | None = None  # on each choice's last delta
    cached_tokens: int = 0  # also in `finish`, but needed for billing if the replica dies before that
