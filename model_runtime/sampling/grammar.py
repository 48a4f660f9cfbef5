"""Constrained output: a mask of the allowed tokens for each draw, from llguidance.

The library is imported on first use, so that the runtime works without it.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from model_runtime.errors import InvalidRequest
from model_runtime.sampling.cpu_time import add_cpu_seconds
from model_runtime.settings import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from model_runtime.text.vocabulary import Vocabulary

Result = TypeVar("Result")

MAX_GRAMMAR_BYTES = 256 * 1024
COMPILE_LIMIT_S = 2.0  # of processor time, so that a busy machine refuses no more than an idle one
MAX_WORKERS = 4

_FIELDS = {"json_schema": "json_schema", "regex": "regex", "gbnf": "grammar", "lark": "grammar"}
_JSON_OPENING = re.compile(r"[{\[]")
_STACK_BYTES = 64 * 2**20  # more than a worker has, so that what passed there cannot overflow here
_STACK_SIZE_LOCK = threading.Lock()
_WORKER_LIMIT = threading.Semaphore(MAX_WORKERS)
# By niceness. A worker inherits it from the thread that starts it, and serves only threads of that priority.
_idle_workers: defaultdict[int, list[subprocess.Popen[str]]] = defaultdict(list)


def validate_grammar(grammar: Grammar) -> None:
    """Raise InvalidRequest for all faults that show without a tokenizer. Blocks while it compiles."""
    _compile_in_worker(grammar)


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    matcher: "LLMatcher"  # at the start; only ever copied. The copies share a lexer, and its lock.
    first_mask: bytes
    rolls_back: bool  # whether the matcher can undo tokens, which drafts need; some Lark features prevent it
    eos_ids: frozenset[int]


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar, prefill: str = "") -> CompiledGrammar:
        """The grammar goes on from `prefill`, the answer so far, if it can have begun there."""
        from llguidance import LLMatcher, LLParserLimits

        text, tokenizer = _compile_in_worker(grammar), self._shared_tokenizer(grammar)

        def build() -> CompiledGrammar:
            limits = LLParserLimits(verbose_errors=False)  # which would quote the output
            matcher = LLMatcher(tokenizer, text, log_level=0, limits=limits)
            if prefill and not matcher.is_error():
                matcher = _after_prefill(matcher, tokenizer, prefill)
            mask = matcher.compute_bitmask()[: 4 * -(-self._vocabulary.size // 32)]
            if matcher.is_error():
                raise ValueError(matcher.get_error())
            probe = matcher.deep_copy()
            allowed = int.from_bytes(mask, "little").bit_length() - 1
            rolls_back = probe.consume_token(allowed) and probe.rollback(1)
            return CompiledGrammar(matcher, mask, rolls_back, self._vocabulary.eos_ids)

        return _run_with_large_stack(build, grammar)

    def _shared_tokenizer(self, grammar: Grammar) -> "LLTokenizer":
        from llguidance import LLTokenizer

        vocabulary = self._vocabulary
        with self._lock:
            if self._tokenizer is None:
                began = time.thread_time()
                backend = vocabulary.pretrained.backend_tokenizer
                size = max(vocabulary.size, backend.get_vocab_size())
                try:
                    self._tokenizer = LLTokenizer(backend.to_str(), size, sorted(vocabulary.eos_ids))
                except ValueError as error:
                    message = f"this model's tokenizer cannot follow a grammar: {error}"
                    raise InvalidRequest(message, _FIELDS[grammar.kind]) from error
                add_cpu_seconds(began - time.thread_time())  # it serves all requests, so none is charged
            return self._tokenizer


def _after_prefill(matcher: "LLMatcher", tokenizer: "LLTokenizer", prefill: str) -> "LLMatcher":
    """A matcher that has read the part of `prefill` that the grammar covers. Prose before JSON is not."""

    def after(text: str) -> "LLMatcher | None":
        copy = matcher.deep_copy()
        return copy if all(map(copy.consume_token, tokenizer.tokenize_str(text))) else None

    opening = _JSON_OPENING.search(prefill)
    for text in dict.fromkeys(
        [prefill, prefill.lstrip(), *([prefill[opening.start() :]] if opening else [])]
    ):
        if continued := after(text):
            return continued
    if opening and not prefill[: opening.start()].strip() and after(opening[0]):
        raise InvalidRequest(
            "The last message begins a JSON value that the constraint does not allow. "
            "Keys must come in the schema's order.",
            "messages",
        )
    return matcher


class GrammarCursor:
    """One choice's place in a grammar.

    The matcher stays ahead by the latest drafts, with their masks, so an accepted draft costs nothing more.
    Only `masks` touches the matcher, since even copying it can wait for another choice's mask.
    """

    def __init__(self, grammar: CompiledGrammar, output: Sequence[int]) -> None:
        self._grammar, self._resumed = grammar, output
        self._unread: list[int] = []  # accepted, but not yet given to the matcher
        self._drafts: list[int] = []
        self._masks = [] if output else [grammar.first_mask]  # before each of `_drafts`, and then after all

    @cached_property
    def _matcher(self) -> "LLMatcher":
        matcher = self._grammar.matcher.deep_copy()
        for token in self._resumed:  # one by one, since the library holds the GIL during each call
            matcher.consume_token(token)
        return matcher

    @property
    def failure(self) -> str | None:
        """Why the matcher gave up, if it did. Its masks are empty from then on."""
        if not self._matcher.is_error():
            return None
        return f"the grammar cannot be followed further: {_first_lines(self._matcher.get_error())}"

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The next token's mask, then one after each draft up to the first that could not be drawn."""
        for token in self._unread:
            self._consume(token)
        self._unread.clear()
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
        self._unread.append(token)

    def _consume(self, token: int) -> None:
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
        idle = _idle_workers[os.getpriority(os.PRIO_PROCESS, 0)]
        worker = _take_worker(idle)
        assert worker.stdin is not None and worker.stdout is not None
        print(json.dumps([grammar.kind, grammar.source, COMPILE_LIMIT_S]), file=worker.stdin, flush=True)
        line = worker.stdout.readline()
        if not line:
            worker.communicate()
            add_cpu_seconds(COMPILE_LIMIT_S)
            if worker.returncode == -signal.SIGPROF:
                raise _compile_error(grammar, f"it takes more than {COMPILE_LIMIT_S:g} s")
            raise _compile_error(grammar, f"it ended the compiler (status {worker.returncode})")
        idle.append(worker)
    reply: tuple[dict[str, str], float] = json.loads(line)
    answer, seconds = reply
    add_cpu_seconds(seconds)
    if "error" in answer:
        raise _compile_error(grammar, answer["error"])
    return answer["grammar"]


def _take_worker(idle: list[subprocess.Popen[str]]) -> subprocess.Popen[str]:
    with suppress(IndexError):
        while (worker := idle.pop()).poll() is not None:
            worker.communicate()
        return worker
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "model_runtime.sampling.grammar_worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a crash there could quote the grammar
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,  # it ends with its input, and not on Ctrl-C
    )


@atexit.register
def _stop_workers() -> None:
    for idle in list(_idle_workers.values()):
        while idle:
            idle.pop().communicate()


def _run_with_large_stack(work: Callable[[], Result], grammar: Grammar) -> Result:
    outcome: Future[Result] = Future()
    seconds: Future[float] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except InvalidRequest as error:
            outcome.set_exception(error)
        except BaseException as error:  # a panic in llguidance is no Exception
            outcome.set_exception(_compile_error(grammar, str(error)))
        seconds.set_result(time.thread_time())

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    add_cpu_seconds(seconds.result())
    return outcome.result()


def _compile_error(grammar: Grammar, cause: str) -> InvalidRequest:
    field = _FIELDS[grammar.kind]
    return InvalidRequest(f"{field} does not compile: {_first_lines(cause)}", field)


def _first_lines(message: str) -> str:
    return " ".join(message.partition("<non-verbose/>")[0].split())[:400]
