"""Builds the draws that can take long, such as those with a grammar's mask, away from the engine's thread.

A step waits only a short time for them. A sequence whose draw is late sits that step out. Its text stays the
same, since its random numbers depend on its position and not on the step.
"""

from collections import deque
from collections.abc import Callable
from concurrent import futures
from functools import partial

from model_runtime.engine.host_pool import HostPool
from model_runtime.engine.pacing import TARGET_STEP_S, Pacer
from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Ending, Job, Sequence, Tenant, sampler_failure
from model_runtime.sampling.cpu_time import cpu_seconds
from slotwise_kernels.sampling import Draw

THREADS_PER_LANE = 4
QUICK_DRAW_S = 0.01  # of processor time; an ordinary schema's mask takes a tenth of this
# A step that serves several tenants waits for this share of a step's usual time, within these bounds.
WAITED_SHARE, SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.6, 0.003, TARGET_STEP_S / 2
# A request ends once its draws have taken MOST_OVERTIME_S more than DRAW_LIMIT_S each.
DRAW_LIMIT_S, MOST_OVERTIME_S = 0.05, 2.0

TOO_SLOW = Ending(
    "error",
    f"the grammar or bad_words take too long to follow: over {DRAW_LIMIT_S * 1000:.0f} ms for a token, again "
    "and again. Make the grammar less ambiguous, or the words fewer",
    no_token_left=True,
)

Task = futures.Future[list[Draw]]


class PooledDraws:
    """For the engine's thread. It handles the sequences whose sampler `is_costly`."""

    def __init__(self, pacer: Pacer) -> None:
        self.pool = HostPool("draws", THREADS_PER_LANE)
        self.wake: Callable[[], None] = lambda: None  # called from the pool, when a late draw is ready
        self.patient = False  # wait for every draw, so that steps do not depend on timing
        self._pacer = pacer
        self._late: dict[Sequence, Task] = {}
        self._too_slow: deque[Job] = deque()
        self._deferred: set[Sequence] = set()  # those whose task had not begun when the last wait ended

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether a step may count on the sequence's next draw. If not, that is started in time."""
        if task := self._late.get(sequence):
            return task.done()
        if self.pool.is_slow(sequence.tenant) and not self.patient:
            if not sequence.pending_draws:
                self._leave_running(sequence, self._start(sequence, []))
            return False
        # A position that is launched before its draw is ready may have to be evaluated again.
        return not sequence.pending_draws or sequence.table.can_repeat

    def sweep(self) -> list[Job]:
        """Drop the draws of sequences that have ended. Returns the jobs that must end with TOO_SLOW."""
        if self._late:
            for sequence in [sequence for sequence in self._late if sequence.ended]:
                self._late.pop(sequence).cancel()
        return [self._too_slow.popleft() for _ in range(len(self._too_slow))]

    def gather(self, plan: StepPlan, costly: list[Sequence], *, overlaps: bool) -> None:
        """Before a plan is launched, get the draws whose last token is known. Late ones leave the plan."""
        known = [sequence for sequence in costly if not sequence.pending_draws]
        for sequence in self._collect(plan, known, take_back=not overlaps):
            plan.leave_out(sequence)

    def gather_rest(self, plan: StepPlan, costly: list[Sequence]) -> None:
        """Get the other draws of a plan that was launched ahead. Late ones evaluate their position again."""
        rest = [sequence for sequence in costly if sequence not in plan.draws and not sequence.ended]
        for sequence in self._collect(plan, rest, take_back=False):
            plan.unsampled.add(sequence)
            sequence.launched -= 1
            sequence.pending_draws -= 1

    def _collect(self, plan: StepPlan, sequences: list[Sequence], *, take_back: bool) -> list[Sequence]:
        """Put the sequences' draws in the plan, and return those that are late.

        With `take_back`, tasks that have not begun are cancelled, since the step needs the host's cores.
        """
        if not sequences:
            return []
        tasks = {}
        for sequence in sorted(sequences, key=lambda sequence: sequence not in self._deferred):
            if task := self._late.pop(sequence, None):
                plan.drafts.pop(sequence, None)  # the task began before these were guessed
                tasks[sequence] = task
            else:
                tasks[sequence] = self._start(sequence, list(plan.drafts.get(sequence, ())))
        self._wait(plan, tasks)
        late: list[Sequence] = []
        begun: set[Tenant] = set()  # each tenant keeps its first task, so that it always advances
        self._deferred = set()
        for sequence, task in tasks.items():
            if take_back and sequence.tenant in begun and task.cancel():
                late.append(sequence)
                self._deferred.add(sequence)
            elif not task.done():
                late.append(sequence)
                self._leave_running(sequence, task)
            elif error := task.exception():
                plan.errors[sequence] = sampler_failure(error)
                plan.set_draws(sequence, [])
            else:
                # A task from an earlier step may hold draws for drafts that have been dropped since.
                plan.set_draws(sequence, task.result()[: 1 + len(plan.drafts.get(sequence, ()))])
            begun.add(sequence.tenant)
        return late

    def _wait(self, plan: StepPlan, tasks: dict[Sequence, Task]) -> None:
        tenants = {s.tenant for s in plan.decodes} | {prefill.sequence.tenant for prefill in plan.prefills}
        usual_s = min(max(WAITED_SHARE * self._pacer.decode_step_s, SHORTEST_WAIT_S), LONGEST_WAIT_S)
        if self.patient:
            futures.wait(tasks.values())
        elif plan.interactive_rows and plan.flex_tokens:
            futures.wait([task for sequence, task in tasks.items() if not sequence.flex], usual_s)
        else:
            futures.wait(tasks.values(), LONGEST_WAIT_S if len(tenants) == 1 else usual_s)

    def _start(self, sequence: Sequence, drafts: list[int]) -> Task:
        tenant, work = sequence.tenant, partial(self._build, sequence, drafts)
        limit_s = QUICK_DRAW_S * (1 + len(drafts))
        return self.pool.submit(tenant, tenant.share.weight, sequence.job.sampler.rules, work, limit_s)

    def _leave_running(self, sequence: Sequence, task: Task) -> None:
        self._late[sequence] = task
        task.add_done_callback(lambda _: self.wake())

    def _build(self, sequence: Sequence, drafts: list[int]) -> list[Draw]:
        """Runs in the pool, for one sequence of a job at a time."""
        job, began = sequence.job, cpu_seconds()
        draws = sequence.sampler.draws(drafts)
        seconds = cpu_seconds() - began
        job.host_s += seconds
        job.overtime_s = max(job.overtime_s + seconds - DRAW_LIMIT_S * len(draws), 0)
        if job.overtime_s > MOST_OVERTIME_S:
            self._too_slow.append(job)
        return draws
