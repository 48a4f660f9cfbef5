"""Records a finished step: appends and charges its tokens, caches full blocks, and sends the deltas."""

import time

from model_runtime.engine.fairness import OUTPUT_TOKEN_COST, Queues
from model_runtime.engine.jobs import Jobs
from model_runtime.engine.pacing import Pacer
from model_runtime.engine.plan import Prefill, StepPlan
from model_runtime.engine.sequence import Ending, Sequence, sampler_failure
from model_runtime.engine.speculation.speculator import Speculator
from model_runtime.request import TokenLogprobs
from slotwise_kernels.sampling import NO_TOKEN_LEFT, Drawn


class Recorder:
    def __init__(self, jobs: Jobs, queues: Queues, pacer: Pacer, speculator: Speculator | None) -> None:
        self._jobs, self._queues, self._pacer, self._speculator = jobs, queues, pacer, speculator

    def record(self, plan: StepPlan, results: list[Drawn]) -> None:
        """The results of a sequence that has ended since the step was planned are ignored."""
        for sequence, error in plan.errors.items():
            if not sequence.ended:
                self._fail(sequence, error)
        row = 0
        for sequence in plan.decodes:
            if plan.drafts and (drafts := plan.drafts.get(sequence)):
                if not sequence.ended:
                    self._record_drafts(sequence, results[row : row + len(drafts) + 1], drafts)
                row += len(drafts)
            elif not sequence.ended and sequence not in plan.unsampled:
                sequence.pending_draws -= 1
                if self._accept(sequence, results[row]):
                    self._deliver(sequence)
            row += 1
        for prefill in plan.prefills:
            if not prefill.sequence.ended:
                self._record_prefill(prefill, results[row : row + prefill.num_outputs])
            row += prefill.num_outputs

    def _record_drafts(self, sequence: Sequence, results: list[Drawn], drafts: list[int]) -> None:
        """Accept draws up to and including the first that differs from its draft."""
        assert self._speculator is not None
        self._speculator.drafted += len(drafts)
        sequence.pending_draws -= 1
        for drawn, draft in zip(results, [*drafts, None], strict=True):
            sequence.launched = len(sequence.tokens)
            if not self._accept(sequence, drawn):
                return
            if sequence.output.ended or drawn.token != draft:
                break
            self._speculator.accepted += 1
        self._deliver(sequence)

    def _record_prefill(self, prefill: Prefill, results: list[Drawn]) -> None:
        sequence, scores = prefill.sequence, results[: len(prefill.scored)]
        sequence.output.prompt_logprobs += [
            TokenLogprobs(score.token, score.logprob, score.top) for score in scores
        ]
        if error := next((score.error for score in scores if score.error), None):
            self._fail(sequence, error)
        elif prefill.draws:
            sequence.pending_draws -= 1
            if self._accept(sequence, results[-1]):
                self._deliver(sequence)
        else:
            self._charge_prompt(sequence, prefill.end)
            sequence.table.commit(prefill.end)
            if sequence.job.unstarted and prefill.end >= sequence.output.prompt_tokens:
                self._jobs.start_next_choice(sequence.job, after=sequence)

    def _charge_prompt(self, sequence: Sequence, written: int) -> None:
        """Charge the given tokens before `written` that are evaluated for the first time.

        Each choice's own work counts against its tenant's share, but a prompt is billed only once.
        """
        count = max(min(written, sequence.given_tokens) - sequence.charged_until, 0)
        sequence.charged_until += count
        self._queues[sequence.flex].charge(sequence, count)
        if sequence.pays_for_prompt:
            sequence.computed_tokens += count
            sequence.tenant.prompt_tokens += count

    def _accept(self, sequence: Sequence, drawn: Drawn) -> bool:
        """Append a token to the output, and charge it. False if the sequence has failed instead."""
        output, tenant = sequence.output, sequence.tenant
        sequence.recomputing = False
        if sequence.first_token_at is None:
            self._charge_prompt(sequence, sequence.given_tokens)
            sequence.first_token_at = time.monotonic()
        if not output.limit:  # it only wanted its prompt evaluated
            output.ended = output.limit_reason
            return True
        if drawn.error is not None:
            ending = Ending("error", drawn.error, no_token_left=drawn.error == NO_TOKEN_LEFT)
            self._jobs.end_sequence(sequence, ending)
            return False
        shifts = output.shifts
        output.accept(drawn)
        job, cost = sequence.job, float(OUTPUT_TOKEN_COST)
        if (host_s := job.host_s) > job.charged_host_s:  # it costs what the device does in that time
            cost += self._pacer.units(host_s - job.charged_host_s)
            job.charged_host_s = host_s
        self._queues[sequence.flex].charge(sequence, cost)
        if job.tokens_left is not None:
            job.tokens_left -= 1
        tenant.output_tokens += 1
        tenant.shifts += output.shifts - shifts
        if not output.ended:
            try:
                sequence.sampler.accept(drawn)
            except Exception as error:
                self._fail(sequence, sampler_failure(error))
                return False
        return True

    def _deliver(self, sequence: Sequence) -> None:
        """Offer the full blocks to the cache, and send the client its new tokens."""
        output, job = sequence.output, sequence.job
        # The newest token has yet to be evaluated, but a choice with a limit of 0 has drawn none.
        written = len(sequence.tokens) - 1 if output.limit else sequence.end
        if written >= sequence.table.next_commit:
            sequence.table.commit(written)
        if output.ended:
            self._jobs.end_sequence(sequence, Ending(output.ended))
        else:
            self._jobs.send(job, output.take_delta())
            self._jobs.end_if_spent(job)
        if job.unstarted:
            self._jobs.start_next_choice(job, after=sequence)

    def _fail(self, sequence: Sequence, error: str) -> None:
        self._jobs.end_sequence(sequence, Ending("error", error))
