"""Constrained output: a mask of the allowed tokens for each draw, from llguidance.

The library is imported on first use, so that the runtime works without it.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from model_runtime.errors import InvalidRequest
from model_runtime.settings import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from model_runtime.text.vocabulary import Vocabulary

Result = TypeVar("Result")

MAX_GRAMMAR_BYTES = 256 * 1024
COMPILE_LIMIT_S = 2.0  # of processor time, so that a busy machine refuses no more than an idle one
MAX_WORKERS = 4

_FIELDS = {"json_schema": "json_schema", "regex": "regex", "gbnf": "grammar", "lark": "grammar"}
_STACK_BYTES = 64 * 2**20  # more than a worker has, so that what passed there cannot overflow here
_STACK_SIZE_LOCK = threading.Lock()
_WORKER_LIMIT = threading.Semaphore(MAX_WORKERS)
_idle_workers: list[subprocess.Popen[str]] = []


def validate_grammar(grammar: Grammar) -> None:
    """Raise InvalidRequest for all faults that show without a tokenizer. Blocks while it compiles."""
    _compile_in_worker(grammar)


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    matcher: "LLMatcher"  # at the start; only ever copied
    first_mask: bytes
    rolls_back: bool  # whether the matcher can undo tokens, which drafts need; some Lark features prevent it
    eos_ids: frozenset[int]


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        from llguidance import LLMatcher, LLParserLimits

        text, tokenizer = _compile_in_worker(grammar), self._shared_tokenizer(grammar)

        def build() -> CompiledGrammar:
            limits = LLParserLimits(verbose_errors=False)  # which would quote the output
            matcher = LLMatcher(tokenizer, text, log_level=0, limits=limits)
            mask = matcher.compute_bitmask()[: 4 * -(-self._vocabulary.size // 32)]
            if matcher.is_error():
                raise ValueError(matcher.get_error())
            probe = matcher.deep_copy()
            allowed = int.from_bytes(mask, "little").bit_length() - 1
            rolls_back = probe.consume_token(allowed) and probe.rollback(1)
            return CompiledGrammar(matcher, mask, rolls_back, self._vocabulary.eos_ids)

        return _run_with_large_stack(build, grammar)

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


def _compile_in_worker(grammar: Grammar) -> str:
    """The grammar in llguidance's own format, once a worker process has compiled it within the limit."""
    if len(grammar.source.encode(errors="replace")) > MAX_GRAMMAR_BYTES:
        raise _compile_error(grammar, f"it is larger than {MAX_GRAMMAR_BYTES // 1024} KiB")
    with _WORKER_LIMIT:
        worker = _take_worker()
        assert worker.stdin is not None and worker.stdout is not None
        print(json.dumps([grammar.kind, grammar.source, COMPILE_LIMIT_S]), file=worker.stdin, flush=True)
        line = worker.stdout.readline()
        if not line:
            worker.communicate()
            if worker.returncode == -signal.SIGPROF:
                raise _compile_error(grammar, f"it takes more than {COMPILE_LIMIT_S:g} s")
            raise _compile_error(grammar, f"it ended the compiler (status {worker.returncode})")
        _idle_workers.append(worker)
    answer: dict[str, str] = json.loads(line)
    if "error" in answer:
        raise _compile_error(grammar, answer["error"])
    return answer["grammar"]


def _take_worker() -> subprocess.Popen[str]:
    with suppress(IndexError):
        while (worker := _idle_workers.pop()).poll() is not None:
            worker.communicate()
        return worker
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "model_runtime.sampling.grammar_worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a crash there could quote the grammar
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # it ends with its input, and not on Ctrl-C
    )


@atexit.register
def _stop_workers() -> None:
    while _idle_workers:
        _idle_workers.pop().communicate()


def _run_with_large_stack(work: Callable[[], Result], grammar: Grammar) -> Result:
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # a panic in llguidance is no Exception
            outcome.set_exception(_compile_error(grammar, str(error)))

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _compile_error(grammar: Grammar, cause: str) -> InvalidRequest:
    field = _FIELDS[grammar.kind]
    return InvalidRequest(f"{field} does not compile: {_first_lines(cause)}", field)


def _first_lines(message: str) -> str:
    return " ".join(message.partition("<non-verbose/>")[0].split())[:400]
