"""One choice's output: its tokens and text, the part not yet sent, and its stop conditions."""

from array import array

from model_runtime.engine.loop_guard import CHECK_INTERVAL, ends_in_cycle
from model_runtime.request import Delta, Finish, GenerationRequest, Resume, StopReason, TokenLogprobs
from model_runtime.text.detokenizer import Detokenizer
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.sampling import Drawn


def output_limit(request: GenerationRequest) -> tuple[int, StopReason]:
    """The most tokens that a request can produce, and the stop reason if it does."""
    policy, max_shifts, prompt_tokens = request.context, request.settings.max_shifts, len(request.prompt)
    limits: list[tuple[int, StopReason]] = [(request.max_tokens, "max_tokens")]
    if not policy.shift:
        limits.append((policy.n_ctx - prompt_tokens, "context_full"))
    elif max_shifts is not None:
        # The last token is drawn but never evaluated, so it may stand where the next shift would happen.
        end = policy.next_shift(prompt_tokens - 1) + max_shifts * policy.n_discard
        limits.append((end + 1 - prompt_tokens, "max_shifts"))
    return min(limits, key=lambda limit: limit[0])


class Output:
    """One choice's tokens and text. `ended` is set by the token that completes it."""

    def __init__(self, request: GenerationRequest, vocabulary: Vocabulary, resume: Resume) -> None:
        settings = request.settings
        self.choice = resume.choice
        # The prompt, and then the output. An array, since block keys and the loop guard read it as bytes.
        self.tokens = array("I", request.prompt)
        self.prompt_tokens = len(request.prompt)
        self.limit, self.limit_reason = output_limit(request)
        self.ended: StopReason | None = None
        self.cached_tokens = 0  # of the request's prompt
        self.prompt_logprobs: list[TokenLogprobs] = []  # sent with the next delta
        self._policy = request.context
        self.shifts = 0  # after the prompt, and before the latest token's draw
        self._eos_ids = vocabulary.eos_ids
        self._stop_ids = frozenset(settings.stop_token_ids)
        self._stops_after = self.prompt_tokens + settings.min_tokens
        self._detokenizer = Detokenizer(
            vocabulary, settings.stop, request.visible_tokens, keep_stop=settings.include_stop_str_in_output
        )
        self._wants_logprobs = settings.top_logprobs is not None
        self._guarded = not settings.ignore_eos if settings.loop_guard is None else settings.loop_guard
        self._has_own_cap = settings.max_tokens is not None and settings.max_tokens >= 0
        self._mirostat_mu = resume.mirostat_mu
        self._unsent_tokens: tuple[int, ...] = ()
        self._unsent_logprobs: tuple[TokenLogprobs, ...] = ()
        resumed_text = []
        for token in resume.tokens:
            resumed_text.append(self._append(token))
            if self.ended:
                break
        self._unsent_text = "".join(resumed_text)[resume.characters_sent :]

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def stop_text(self) -> str | None:
        return self._detokenizer.stop_text

    def accept(self, drawn: Drawn) -> None:
        self._mirostat_mu = drawn.mirostat_mu
        if self._wants_logprobs:
            self._unsent_logprobs += (TokenLogprobs(drawn.token, drawn.logprob, drawn.top),)
        self._unsent_tokens += (drawn.token,)
        self._unsent_text += self._append(drawn.token)

    def take_delta(self, finish: Finish | None = None) -> Delta:
        """All that is new since the last call."""
        # After a failure, do not flush the held-back text: the next replica may find it starts a stop string.
        if finish is not None and not finish.replica_failed:
            self._unsent_text += self._detokenizer.flush()
        delta = Delta(
            self.choice,
            self._unsent_text,
            self._unsent_tokens,
            self._unsent_logprobs,
            (),
            self._mirostat_mu,
            finish,
            self.cached_tokens,
        )
        if self.prompt_logprobs:
            if len(self.prompt_logprobs) == self.prompt_tokens - 1:
                delta.prompt_logprobs = tuple(self.prompt_logprobs)
            self.prompt_logprobs.clear()
        self._unsent_text, self._unsent_tokens, self._unsent_logprobs = "", (), ()
        return delta

    def _append(self, token: int) -> str:
        """Returns the text that the token makes safe to send."""
        tokens, detokenizer, policy = self.tokens, self._detokenizer, self._policy
        tokens.append(token)
        length = len(tokens)
        is_stop = token in self._stop_ids and length > self._stops_after
        text = detokenizer.stop_at(token) if is_stop else detokenizer.push(token)
        if length > policy.n_ctx:
            self.shifts = policy.output_shifts(self.prompt_tokens, length - self.prompt_tokens)
        count = length - self.prompt_tokens
        if token in self._eos_ids:
            self.ended = "eos"
        elif detokenizer.stop_text is not None:
            self.ended = "stop"
        elif count >= self.limit:
            self.ended = self.limit_reason
        elif self._guarded and not count % CHECK_INTERVAL:
            shifted = self.shifts > 0
            if (shifted or not self._has_own_cap) and ends_in_cycle(tokens, count, policy.n_ctx):
                self.ended = "shift_loop" if shifted else "repetition"
        return text
