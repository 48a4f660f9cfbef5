"""Turns a request, and the tokens drawn for it so far, into each next `Draw`.

All that a draw depends on follows from the request and its `Resume`, so any replica can continue it.
"""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from model_runtime.request import GenerationRequest, Resume
from model_runtime.sampling.bans import TokenSearch, WordPrefixes
from model_runtime.sampling.chain import bounded, build_chain
from model_runtime.sampling.cpu_time import cpu_seconds
from model_runtime.sampling.grammar import GrammarCursor
from model_runtime.sampling.repetition import DryRule, Repeats, SeenTokens
from model_runtime.sampling.rules import LONG_HISTORY_TOKENS, RuleCompiler, is_slow_to_prepare
from model_runtime.sampling.thinking import ThinkingProgress, ThinkingRule
from slotwise_kernels.sampling import Chain, Draw, Drawn, Kind

if TYPE_CHECKING:
    from model_runtime.text.vocabulary import Vocabulary


class _History(NamedTuple):
    """What the stages in use keep of the tokens so far."""

    seen: SeenTokens | None = None
    repeats: Repeats | None = None
    prefixes: WordPrefixes = frozenset()
    thinking: ThinkingProgress | None = None

    @property
    def is_long(self) -> bool:
        seen, repeats = self.seen, self.repeats
        sizes = (
            len(repeats.window) if repeats else 0,
            len(seen.edits[0] if seen.window is None else seen.window) if seen else 0,
        )
        return max(sizes) > LONG_HISTORY_TOKENS


class SamplerFactory:
    """One for each model. Any thread may call it."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self.eos_ids = vocabulary.eos_ids
        self.search = TokenSearch(vocabulary.token_bytes, vocabulary.special_ids | vocabulary.eos_ids)
        self.rules = RuleCompiler(vocabulary, self.search)

    def prepare(self, request: GenerationRequest) -> "RequestSampler":
        """Do the slow work, such as compiling a grammar, on the caller's thread. Raises InvalidRequest."""
        began = cpu_seconds()
        sampler = RequestSampler(request, self)
        sampler.prepare_s = cpu_seconds() - began if is_slow_to_prepare(request) else 0.0
        return sampler


class RequestSampler:
    """What the choices of one request share."""

    def __init__(self, request: GenerationRequest, factory: SamplerFactory) -> None:
        settings = request.settings
        self.request = request
        self.chain = build_chain(settings)
        self.rules = factory.rules.compile(request)
        self.bans, self.grammar = self.rules.bans, self.rules.grammar
        self.prepare_s = 0.0  # the processor time that building it took
        kinds = {stage.kind for stage in self.chain.stages}
        self._penalties = Kind.PENALTIES in kinds
        self._dry: DryRule | None = None
        if Kind.DRY in kinds:
            size = settings.dry_penalty_last_n if settings.dry_penalty_last_n > 0 else request.context.n_ctx
            self._dry = DryRule(settings, size, factory.search.containing_any(settings.dry_sequence_breakers))
        limit = request.thinking_limit
        self.thinking = ThinkingRule(limit, factory.search) if limit else None
        self.reads_history = bool(self._penalties or self._dry or self.bans.follow_text or self.thinking)
        self._at_start = self._history(())
        self._resumed = {resume: self._start(resume.choice, resume) for resume in request.resume}

    def choice(self, index: int, resume: Resume | None = None) -> "ChoiceSampler":
        return (resume and self._resumed.pop(resume, None)) or self._start(index, resume)

    def _start(self, index: int, resume: Resume | None) -> "ChoiceSampler":
        output = resume.tokens if resume else ()
        settings = self.request.settings
        mu = resume.mirostat_mu if resume else None
        if mu is None and settings.mirostat:
            mu = bounded(2 * settings.mirostat_tau)
        cursor = GrammarCursor(self.grammar, output) if self.grammar is not None else None
        history = self._history(output) if output else self._at_start
        return ChoiceSampler(self, index, len(output), history, cursor, mu)

    def _history(self, output: Sequence[int]) -> _History:
        prompt, settings, n_ctx = self.request.prompt, self.request.settings, self.request.context.n_ctx
        prefixes: WordPrefixes = frozenset()
        for token in output if self.bans.follow_text else ():
            prefixes = self.bans.prefixes_after(prefixes, token)
        return _History(
            SeenTokens.of(prompt, output, settings, n_ctx) if self._penalties else None,
            Repeats.of([*prompt, *output], self._dry) if self._dry else None,
            prefixes,
            self.thinking.progress(output) if self.thinking else None,
        )


class ChoiceSampler:
    """One choice's sampling state, which builds each of its draws. One thread at a time may use it."""

    def __init__(
        self,
        shared: RequestSampler,
        index: int,
        position: int,
        history: _History,
        cursor: GrammarCursor | None,
        mirostat_mu: float | None,
    ) -> None:
        settings = shared.request.settings
        self._seed, self._chain, self._bans = shared.request.seed, shared.chain, shared.bans
        self._eos_banned_until = float("inf") if settings.ignore_eos else settings.min_tokens
        self._reads_history, self._thinking = shared.reads_history, shared.thinking
        self._index, self._position, self._history = index, position, history
        self._cursor, self._mirostat_mu = cursor, mirostat_mu
        self._follows_output = shared.reads_history or cursor is not None or mirostat_mu is not None
        self._min_tokens = settings.min_tokens
        self._unread: list[int] = []  # accepted, but not yet in the history
        # Whether `draws` can take long. `accept` never does.
        self.is_costly = cursor is not None or self._bans.follow_text or history.is_long
        # From `min_tokens` on, draws that do not follow the output differ only in their position.
        bias = self._bans.edits(frozenset(), settings.ignore_eos)
        self._plain_draw = Draw(self._seed, index, position, self._chain, bias)

    def next_draw(self) -> Draw:
        """The same as `draws()[0]`, but faster, since it may return the last call's object, updated."""
        if self._follows_output or self._position < self._min_tokens:
            return self.draws()[0]
        self._plain_draw.position = self._position
        return self._plain_draw

    def draws(self, drafts: Sequence[int] = ()) -> list[Draw]:
        """The next draw, then one after each draft token, each as it would be once those are accepted.

        There are fewer if the grammar forbids a draft, and just one under Mirostat, whose state depends on
        the logits.
        """
        histories = [self._catch_up()]
        if self._mirostat_mu is not None:
            drafts = ()
        if self._cursor is not None:
            masks = self._cursor.masks(drafts)
            drafts = drafts[: len(masks) - 1]
        for token in drafts:
            histories.append(self._after(histories[-1], token))
        draws = [self._draw(ahead, history) for ahead, history in enumerate(histories)]
        if self._cursor is not None:
            for draw, mask in zip(draws, masks, strict=True):
                draw.mask, draw.dead_end = mask, self._cursor.failure or draw.dead_end
        if self._thinking is not None:
            for draw, history in zip(draws, histories, strict=True):
                assert history.thinking
                self._thinking.restrict(draw, history.thinking)
        return draws

    def accept(self, drawn: Drawn) -> None:
        self._position += 1
        if not self._follows_output:
            return
        if self._reads_history:
            self._unread.append(drawn.token)
        self._mirostat_mu = drawn.mirostat_mu
        if self._cursor is not None:
            self._cursor.accept(drawn.token)

    def _catch_up(self) -> _History:
        if self._unread:
            for token in self._unread:
                self._history = self._after(self._history, token)
            self._unread.clear()
            self.is_costly = self.is_costly or self._history.is_long
        return self._history

    def _draw(self, ahead: int, history: _History) -> Draw:
        position = self._position + ahead
        seen, repeats, prefixes, _ = history
        return Draw(
            self._seed,
            self._index,
            position,
            self._chain,
            self._bans.edits(prefixes, position < self._eos_banned_until),
            None,
            seen.edits if seen else None,
            repeats.edits if repeats else None,
            self._mirostat_mu,
        )

    def _after(self, history: _History, token: int) -> _History:
        if not self._reads_history:
            return history
        seen, repeats, prefixes, thinking = history
        return _History(
            seen.after(token) if seen else None,
            repeats.after(token) if repeats else None,
            self._bans.prefixes_after(prefixes, token) if self._bans.follow_text else prefixes,
            self._thinking.after(thinking, token) if self._thinking and thinking else None,
        )


def scoring_draw(token: int, top: int | None) -> Draw:
    """Asks for the model's log probability of a token that is already known, and its `top` likeliest."""
    return Draw(0, 0, 0, _scoring_chain(top or 0), scored_token=token)


@cache
def _scoring_chain(top: int) -> Chain:
    return Chain(top_logprobs=top)
