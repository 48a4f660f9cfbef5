"""Constrained output: a mask of the allowed tokens for each draw, from llguidance.

The library is imported on first use, so that the runtime works without it.
"""

import json
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from model_runtime.request import InvalidRequest
from model_runtime.settings import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    from model_runtime.text.vocabulary import Vocabulary

Result = TypeVar("Result")

MAX_GRAMMAR_BYTES = 256 * 1024
COMPILE_LIMIT_S = 2.0
# Between two JSON tokens. Given the choice, a model may write whitespace until its cap.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"

# The compiler recurses along chains of rules, and a stack overflow in native code ends the process.
_COMPILER_STACK_BYTES = 256 * 2**20
_STACK_SIZE_LOCK = threading.Lock()
_SCHEMA_OPTIONS = ("lenient", "coerce_one_of")
_FIELDS = {"json_schema": "json_schema", "regex": "regex", "gbnf": "grammar", "lark": "grammar"}
# Lark's strings, comments and regular expressions, in which "%json" means nothing, or else that keyword
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\])*/?|(%json\s*)')


def validate_grammar(grammar: Grammar) -> None:
    """Raise InvalidRequest for all faults that show without a tokenizer. May block for COMPILE_LIMIT_S."""
    from llguidance import LLMatcher

    def validate() -> None:
        failed, messages = LLMatcher.validate_grammar_with_warnings(_translate(grammar), limits=_limits())
        if failed:
            raise ValueError(messages[0])

    _compile_apart(validate, grammar)


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    matcher: "LLMatcher"  # at the start; only ever copied
    first_mask: bytes
    rolls_back: bool  # some Lark features rule it out, and with it drafts
    eos_ids: frozenset[int]


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        from llguidance import LLMatcher

        tokenizer = self._shared_tokenizer(grammar)

        def build() -> CompiledGrammar:
            matcher = LLMatcher(tokenizer, _translate(grammar), log_level=0, limits=_limits())
            mask = matcher.compute_bitmask()[: 4 * -(-self._vocabulary.size // 32)]
            if matcher.is_error():
                raise ValueError(matcher.get_error())
            probe = matcher.deep_copy()
            allowed = int.from_bytes(mask, "little").bit_length() - 1
            rolls_back = probe.consume_token(allowed) and probe.rollback(1)
            return CompiledGrammar(matcher, mask, rolls_back, self._vocabulary.eos_ids)

        return _compile_apart(build, grammar)

    def _shared_tokenizer(self, grammar: Grammar) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        vocabulary = self._vocabulary
        with self._lock:
            if self._tokenizer is None:
                size = max(vocabulary.size, len(vocabulary.pretrained))
                try:
                    self._tokenizer = from_tokenizer(vocabulary.pretrained, size, sorted(vocabulary.eos_ids))
                except ValueError as error:
                    message = f"this model's tokenizer cannot follow a grammar: {error}"
                    raise InvalidRequest(message, _FIELDS[grammar.kind]) from error
            return self._tokenizer


class GrammarCursor:
    """One choice's place in a grammar.

    The matcher stays ahead by the latest drafts, with their masks, so an accepted draft costs nothing more.
    """

    def __init__(self, grammar: CompiledGrammar, output: Sequence[int]) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher.deep_copy()
        self._drafts: list[int] = []
        self._masks = [] if output else [grammar.first_mask]  # before each of `_drafts`, and then after all
        if output:
            self._matcher.consume_tokens(list(output))

    @property
    def failure(self) -> str | None:
        """Why the matcher gave up, if it did. Its masks are empty from then on."""
        if not self._matcher.is_error():
            return None
        return f"the grammar cannot be followed further: {_first_lines(self._matcher.get_error())}"

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The next token's mask, then one after each draft up to the first that could not be drawn."""
        self._forget_drafts()
        if not self._masks:
            self._masks.append(self._mask())
        for token in drafts if self._grammar.rolls_back else ():
            if token in self._grammar.eos_ids or not self._masks[-1][token >> 3] >> (token & 7) & 1:
                break
            self._drafts.append(token)
            self._matcher.consume_token(token)
            self._masks.append(self._mask())
        return list(self._masks)

    def accept(self, token: int) -> None:
        if self._drafts and self._drafts[0] == token:
            del self._drafts[0], self._masks[0]
        else:
            self._forget_drafts()
            self._matcher.consume_token(token)
            self._masks.clear()

    def _forget_drafts(self) -> None:
        if self._drafts:
            self._matcher.rollback(len(self._drafts))
            del self._drafts[:], self._masks[1:]

    def _mask(self) -> bytes:
        size = len(self._grammar.first_mask)
        mask = self._matcher.compute_bitmask()[:size]
        # A matcher in error allows the end of text, which would pass off a broken output as complete.
        return bytes(size) if self._matcher.is_error() else mask


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)  # which would quote the output


def _compile_apart(work: Callable[[], Result], grammar: Grammar) -> Result:
    """Run `work` on a thread with a deep stack. One that is given up on ends by llguidance's own limits."""
    field = _FIELDS[grammar.kind]
    if len(grammar.source.encode(errors="replace")) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{field} may take at most {MAX_GRAMMAR_BYTES // 1024} KiB", field)
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # a panic in llguidance is no Exception
            outcome.set_exception(ValueError(str(error)))

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    try:
        return outcome.result(COMPILE_LIMIT_S)
    except TimeoutError:
        raise InvalidRequest(f"{field} does not compile within {COMPILE_LIMIT_S:g} s", field) from None
    except ValueError as error:
        raise InvalidRequest(f"{field} does not compile: {_first_lines(str(error))}", field) from None


def _first_lines(message: str) -> str:
    return " ".join(message.partition("<non-verbose/>")[0].split())[:400]


def _translate(grammar: Grammar) -> str:
    from llguidance import LLMatcher

    from model_runtime.sampling.gbnf import gbnf_to_lark

    match grammar.kind:
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(_bound_whitespace(json.loads(grammar.source)))
        case "regex":
            return LLMatcher.grammar_from_regex(grammar.source)
        case "gbnf":
            return LLMatcher.grammar_from_lark(gbnf_to_lark(grammar.source))
        case "lark":
            return LLMatcher.grammar_from_lark(_bound_embedded_schemas(grammar.source))


def _bound_whitespace(schema: object) -> str:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a schema must be an object")
    # The other options are patterns for separators, which could bring unbounded whitespace back.
    given = schema.get("x-guidance")
    options = {key: given[key] for key in _SCHEMA_OPTIONS if isinstance(given, dict) and key in given}
    return json.dumps(schema | {"x-guidance": options | {"whitespace_pattern": JSON_WHITESPACE}})


def _bound_embedded_schemas(lark: str) -> str:
    pieces, copied, position = [], 0, 0
    while piece := _LARK_PIECE.search(lark, position):
        position = piece.end()
        if piece[1]:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            pieces += [lark[copied : piece.end()], _bound_whitespace(schema)]
            copied = position
    return "".join([*pieces, lark[copied:]])
