"""The part of a request's sampler that is slow to build and does not depend on its prompt."""

import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from model_runtime.request import GenerationRequest
from model_runtime.sampling.bans import Bans, TokenSearch
from model_runtime.sampling.grammar import CompiledGrammar, GrammarCompiler

if TYPE_CHECKING:
    from model_runtime.text.vocabulary import Vocabulary

MANY_BIASES = 256
LONG_HISTORY_TOKENS = 4096  # from which penalties and DRY take too long for the engine's thread


@dataclass(frozen=True, eq=False)
class Rules:
    """One thread at a time may build draws from them."""

    bans: Bans
    grammar: CompiledGrammar | None


def batch_key(request: GenerationRequest) -> Hashable:
    """Equal for the prompts that one client's request brought, since they have the very same deadline."""
    return request.share.tenant, request.deadline


def is_slow_to_prepare(request: GenerationRequest) -> bool:
    """Whether building its sampler can take more than a millisecond."""
    settings = request.settings
    num_tokens = len(request.prompt) + sum(len(resume.tokens) for resume in request.resume)
    return _is_slow_to_compile(request) or bool(settings.dry_multiplier) or num_tokens > LONG_HISTORY_TOKENS


def _is_slow_to_compile(request: GenerationRequest) -> bool:
    settings = request.settings
    return bool(settings.grammar or settings.bad_words) or len(settings.logit_bias) > MANY_BIASES


class RuleCompiler:
    """Compiles once for all the prompts of a client's request. Any thread may call it.

    Other requests do not share the result: a grammar's lexer grows as it is used, towards a limit.
    """

    def __init__(self, vocabulary: "Vocabulary", search: TokenSearch) -> None:
        self._eos_ids, self._search = vocabulary.eos_ids, search
        self._grammars = GrammarCompiler(vocabulary)
        self._lock = threading.Lock()
        self._in_use: WeakValueDictionary[Hashable, Rules] = WeakValueDictionary()
        self._latest: deque[Rules] = deque(maxlen=4)  # kept for prompts that come after the first has ended

    def compile(self, request: GenerationRequest) -> Rules:
        if not _is_slow_to_compile(request):
            return self._compile(request)
        settings = request.settings
        sources = (settings.grammar, settings.bad_words, settings.logit_bias, request.visible_tokens)
        key = (batch_key(request), sources, request.prefill)
        with self._lock:
            rules = self._in_use.get(key)
        if rules is None:
            rules = self._compile(request)
            with self._lock:
                self._in_use[key] = rules
                self._latest.append(rules)
        return rules

    def _compile(self, request: GenerationRequest) -> Rules:
        settings = request.settings
        bans = Bans(settings, self._eos_ids, self._search, request.visible_tokens)
        grammar = self._grammars.compile(settings.grammar, request.prefill) if settings.grammar else None
        return Rules(bans, grammar)
