"""Checks a fused sampler against the reference, and takes it out of service if they differ."""

import logging
import threading
import time
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from model_runtime.sampling.self_check.agreement import disagreement
from model_runtime.sampling.self_check.backends import SampleFunction
from model_runtime.sampling.self_check.dumps import Fault, save_fault
from model_runtime.sampling.self_check.probes import probes
from slotwise_kernels.backend import Decoder, OverlappingDecoder, StatesReader, Step, UnsampledStep
from slotwise_kernels.batch import Chunk
from slotwise_kernels.reference.sampler import sample_row
from slotwise_kernels.sampling import Draw, Drawn

logger = logging.getLogger(__name__)

RECHECK_EVERY = 509  # draws; a prime, so that no batch size keeps it on the same row
RECHECK_SHARE = 0.002  # of one core, at most


class SamplerGuard:
    """Launches the engine's steps, and rechecks some of their draws, one at a time, on another thread."""

    def __init__(
        self,
        dump_dir: str | Path | None = None,
        force_reference: bool = False,
        recheck_every: int = RECHECK_EVERY,
        recheck_share: float = RECHECK_SHARE,
    ) -> None:
        self.faults = 0
        self._dump_dir = None if dump_dir is None else Path(dump_dir)
        self._use_reference = force_reference
        self._promised_overlap = False
        self._recheck_every, self._recheck_share = recheck_every, recheck_share
        self._draws_until_recheck = recheck_every - 1
        self._next_recheck_at = 0.0
        self._recheck: threading.Thread | None = None

    def check_at_start(self, sample: SampleFunction, vocab_size: int) -> None:
        """Try every stage of the fused sampler, at the model's vocabulary size."""
        if self._use_reference:
            return
        logits, draws = probes(vocab_size)
        for row, draw, drawn in zip(logits, draws, sample(logits, draws), strict=True):
            self._check_draw(row, draw, drawn)

    def overlaps(self, decoder: Decoder) -> TypeGuard[OverlappingDecoder]:
        """Whether a step may take its tokens from the one before. The answer holds until the next call."""
        self._promised_overlap = decoder.overlaps and not self._use_reference
        return self._promised_overlap

    def launch(self, decoder: Decoder, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> Step:
        if self._use_reference and not self._promised_overlap:
            return _ReferenceStep(decoder.launch(chunks, ()), draws)
        return _FusedStep(decoder.launch(chunks, draws), draws, self)

    def sample(self, step: UnsampledStep, draws: Sequence[Draw]) -> Step:
        """Launch the fused sampler for a forward pass that was launched ahead, after `overlaps` agreed."""
        if draws:
            step.sample(draws)
        return _FusedStep(step, draws, self)

    def wait(self) -> None:
        """Let a running recheck finish."""
        if self._recheck is not None:
            self._recheck.join()

    def review(self, step: Step, draws: Sequence[Draw], results: Sequence[Drawn]) -> None:
        """Start a recheck of one of a step's draws, if one is due or claims an error."""
        row = self._draws_until_recheck
        self._draws_until_recheck = (row - len(results)) % self._recheck_every
        failed = [index for index, drawn in enumerate(results) if drawn.error is not None]
        if not failed and row >= len(results):
            return
        if time.monotonic() < self._next_recheck_at or (
            self._recheck is not None and self._recheck.is_alive()
        ):
            return
        row = failed[0] if failed else row
        arguments = (step.logits(row), copy(draws[row]), results[row])  # the engine reuses its draws
        self._recheck = threading.Thread(target=self._recheck_draw, args=arguments, name="sampler-recheck")
        self._recheck.start()

    def _recheck_draw(self, logits: NDArray[np.float32], draw: Draw, drawn: Drawn) -> None:
        started, started_cpu = time.monotonic(), time.thread_time()
        self._check_draw(logits, draw, drawn)
        self._next_recheck_at = started + (time.thread_time() - started_cpu) / self._recheck_share

    def _check_draw(self, logits: NDArray[np.float32], draw: Draw, drawn: Drawn) -> None:
        reason = disagreement(logits, draw, drawn)
        if reason is None:
            return
        evidence = self._dump(Fault(logits, draw, drawn, reason))
        if not self.faults:
            logger.error("The fused sampler is faulty: %s. The reference takes over. %s", reason, evidence)
        self._use_reference = True
        self.faults += 1

    def _dump(self, fault: Fault) -> str:
        if self._dump_dir is None:
            return "Start with --dump-dir to save such a draw for a bug report."
        try:
            path = save_fault(fault, self._dump_dir)
        except OSError as error:
            return f"The draw could not be saved: {error}"
        return f"See `slotwise replay {path}`." if path else f"{self._dump_dir} holds enough dumps already."


class _FusedStep:
    def __init__(self, step: Step, draws: Sequence[Draw], guard: SamplerGuard) -> None:
        self._step, self._draws, self._guard = step, draws, guard

    def result(self) -> list[Drawn]:
        results = self._step.result()
        self._guard.review(self._step, self._draws, results)
        return results

    def logits(self, output: int) -> NDArray[np.float32]:
        return self._step.logits(output)

    def states(self) -> StatesReader:
        return self._step.states()


class _ReferenceStep:
    def __init__(self, step: Step, draws: Sequence[Draw]) -> None:
        self._step, self._draws = step, draws

    def result(self) -> list[Drawn]:
        self._step.result()
        return [sample_row(self.logits(row), draw) for row, draw in enumerate(self._draws)]

    def logits(self, output: int) -> NDArray[np.float32]:
        return self._step.logits(output)

    def states(self) -> StatesReader:
        return self._step.states()
