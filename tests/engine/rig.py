"""Steps an engine core by hand, so that tests count in steps and never in seconds."""

import contextlib
import itertools
import time

from model_runtime.context import resolve_context
from model_runtime.engine.sequence import Job
from model_runtime.engine.validation import validate
from model_runtime.engine.waiting import WaitingCounter
from model_runtime.request import GenerationRequest, Resume, Share
from model_runtime.sampling.state import SamplerFactory
from model_runtime.settings import DECLARATIONS, Settings

_ids = itertools.count()


def make_request(prompt, window, max_tokens=8, seed=0, tenant="default", weight=1, max_slots=None, **fields):
    """`fields` are settings, or else fields of the request. A `max_tokens` of -1 names no cap."""
    given = {name: fields.pop(name) for name in list(fields) if name in DECLARATIONS}
    settings = Settings(**{"ignore_eos": True, "top_logprobs": 0, "max_tokens": max_tokens} | given)
    return GenerationRequest(
        **{"request_id": f"request-{next(_ids)}", "deadline": time.time() + 3600} | fields,
        prompt=tuple(prompt),
        settings=settings,
        context=resolve_context(settings, window, len(prompt))[0],
        seed=seed,
        max_tokens=4096 if max_tokens == -1 else max_tokens,
        share=Share(tenant, weight, max_slots),
    )


class Choice:
    """What a client has received of one choice."""

    def __init__(self, index):
        self.index, self.text, self.tokens, self.logprobs, self.prompt_logprobs = index, "", [], [], []
        self.finish = self.mirostat_mu = None

    @property
    def scored(self):
        return [(entry.token, entry.logprob) for entry in self.logprobs]

    def resume(self):
        return Resume(self.index, tuple(self.tokens), self.mirostat_mu, len(self.text))


class Answer:
    """A sink. Its attributes beyond these are those of its first choice."""

    def __init__(self, request):
        self.request = request
        indices = [resume.choice for resume in request.resume] or range(request.settings.n)
        self.choices = {index: Choice(index) for index in indices}
        self.late = []  # deltas that followed their choice's finish

    def __call__(self, delta):
        choice = self.choices[delta.choice]
        if choice.finish:
            self.late.append(delta)
        choice.text += delta.text
        choice.tokens += delta.tokens
        choice.logprobs += delta.logprobs
        choice.prompt_logprobs += delta.prompt_logprobs
        choice.finish, choice.mirostat_mu = delta.finish, delta.mirostat_mu

    def __getattr__(self, name):
        return getattr(next(iter(self.choices.values())), name)

    @property
    def done(self):
        return all(choice.finish for choice in self.choices.values())


class Rig:
    load_bytes_per_s = 1e15

    def __init__(self, core, checked=True):
        self.core, self.checked, self.steps = core, checked, 0
        core.draws.patient = True
        self.waiting_counter = WaitingCounter()
        self._samplers = SamplerFactory(core.vocabulary)

    def submit(self, prompt, **fields):
        return self.submit_request(make_request(prompt, self.core.config.window, **fields))

    def submit_request(self, request):
        core, answer = self.core, Answer(request)
        validate(request, core.config, core.vocabulary.size, core.adapters.sources)
        self.waiting_counter.enter(request)
        core.jobs.add(Job(request, self._samplers.prepare(request), answer, self.waiting_counter))
        return answer

    def cancel(self, answer):
        with self._copies_paused():
            self.core.jobs.cancel(answer.request.request_id)
        self.wait_for_copies()

    def step(self, count=1):
        advanced = False
        for _ in range(count):
            with self._copies_paused():
                advanced = self.core.step()
            advanced |= self.wait_for_copies()
            self.steps += 1
            if self.checked:
                self.core.check_integrity()
        return advanced

    def _copies_paused(self):
        """Copies run between steps and always seem to pay, so that a test does the same in every run."""
        if not self.core.offloading:
            return contextlib.nullcontext()
        self.wait_for_copies()
        self.core.offloading.copier.bytes_per_s = self.load_bytes_per_s
        return self.core.offloading.copier._changed

    def wait_for_copies(self):
        """Whether a load has finished, and so the next step has work."""
        if not self.core.offloading:
            return False
        copier = self.core.offloading.copier
        while not copier.is_idle:
            time.sleep(0.0002)
        return not copier.finished.empty()

    def run_until(self, condition, max_steps=5000):
        """Returns the steps taken."""
        for taken in range(max_steps + 1):
            if condition():
                return taken
            assert self.step() or condition(), "the engine is idle"
        raise AssertionError(f"not within {max_steps} steps")

    def drain(self, max_steps=5000):
        """Run until every request has ended, and check that nothing is left held."""
        taken = self.run_until(lambda: not self.core.jobs.open and not self.core.in_flight, max_steps)
        while self.wait_for_copies():
            self.step()
        assert all(pool.num_available == pool.num_blocks for pool in self.core.cache.pools)
        assert (
            not self.waiting_counter.by_tenant()
            and not self.waiting_counter.by_tenant(flex=True)
            and not self.core.slots.running
            and not self.core.slots.paused
        )
        return taken

    def generate(self, prompt, **fields):
        answer = self.submit(prompt, **fields)
        self.drain()
        return answer

    def evict_cache(self, pools=None):
        for pool in pools or self.core.cache.pools:
            for block in [pool.allocate() for _ in range(pool.num_available)]:
                pool.release(block)

    def preempt_all(self):
        assert not self.core.in_flight
        for sequence in [*self.core.slots.running, *self.core.slots.paused]:
            self.core.slots.preempt(sequence)
