"""Any order of arrivals, steps, cancellations, preemptions and failovers: no leak, no stale read, no hang."""

from collections import Counter
from dataclasses import astuple, replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from model_runtime.engine.kv.block_table import window_blocks
from model_runtime.engine.kv.offload.tiers import HostTier
from model_runtime.engine.kv.sliding import prompt_headroom, span_blocks
from tests.engine.fakes import expected, fake_rig, noise, stammer
from tests.engine.rig import make_request

WINDOW = 80
WEIGHTS = {"a": 1, "b": 3, "c": 0.5}
CONTEXTS = st.fixed_dictionaries(
    {
        "n_ctx": st.sampled_from([WINDOW, 10, 33, 48]),
        "n_keep": st.sampled_from([None, -1, 16, 17]),
        "n_discard": st.sampled_from([0, 1, 19, 100]),
    }
)


class EngineMachine(RuleBasedStateMachine):
    overlaps = False

    @initialize(
        slots=st.integers(1, 5),
        spare_blocks=st.sampled_from([0, 2, 6, 40]),
        step_tokens=st.sampled_from([64, 5, 21]),
        sliding_window=st.sampled_from([0, 2, 17, 30]),
        spare_sliding_blocks=st.sampled_from([0, 5, 40]),
        states=st.sampled_from([0, 2, 7, 30]),
        offload_bytes=st.sampled_from([0, 1000, 10**6]),
    )
    def start(
        self, slots, spare_blocks, step_tokens, sliding_window, spare_sliding_blocks, states, offload_bytes
    ):
        least = min(2 * span_blocks(sliding_window), window_blocks(WINDOW)) + prompt_headroom(step_tokens)
        self.layers = {"sliding_window": sliding_window, "recurrent": states > 0}
        self.rig = fake_rig(
            window=WINDOW,
            slots=slots,
            blocks=window_blocks(WINDOW) + spare_blocks,
            step_tokens=step_tokens,
            model=stammer,
            overlaps=self.overlaps,
            sliding_window=sliding_window,
            sliding_blocks=least + spare_sliding_blocks if sliding_window else 0,
            num_states=states,
            tiers=[HostTier(offload_bytes)] if offload_bytes else [],
        )
        self.answers, self.cancelled = [], set()

    def open_answers(self):
        return [answer for answer in self.answers if not answer.done]

    @rule(
        context=CONTEXTS,
        stem=st.integers(0, 1),
        length=st.sampled_from([40, 1, 9, 16, 32, 33, WINDOW, 190]),
        shift=st.booleans(),
        max_tokens=st.sampled_from([70, 0, 1, 20, 150]),
        tenant=st.sampled_from(list(WEIGHTS)),
        copies=st.integers(1, 3),
        urgency=st.sampled_from([{}, {"flex": True}, {"priority": -1}, {"flex": True, "priority": 1}]),
        extra=st.sampled_from(
            [{}, {"n": 3}, {"prompt_logprobs": True}, {"cache_prompt": False}, {"repeat_penalty": 1.1},
             {"grp_attn_n": 4, "n_ctx": 48}, {"max_shifts": 2}, {"context_shift": False}]
        ),
    )  # fmt: skip
    def arrive(self, context, stem, length, shift, max_tokens, tenant, copies, urgency, extra):
        fields = context | urgency | extra
        if shift and "context_shift" not in extra:
            fields["truncation"] = "shift"
        else:
            length = min(length, fields["n_ctx"])
        for copy in range(copies):
            answer = self.rig.submit(
                noise(length, stem),
                max_tokens=max_tokens,
                seed=copy // 2,
                tenant=tenant,
                weight=WEIGHTS[tenant],
                max_slots=2 if tenant == "c" else None,
                **fields,
            )
            self.answers.append(answer)

    @precondition(lambda self: self.answers)
    @rule(pick=st.integers(0, 100))
    def follow_up(self, pick):
        """A chat's next turn, whose prompt holds what an earlier request has generated."""
        earlier = self.answers[pick % len(self.answers)]
        prompt = [*earlier.request.prompt, *earlier.tokens[: pick % 2 * 1000], *noise(3)]
        request = make_request(prompt[:WINDOW], WINDOW)
        if earlier.request.context.long_prompts:
            request = replace(request, prompt=tuple(prompt), context=earlier.request.context)
        self.answers.append(self.rig.submit_request(replace(request, share=earlier.request.share)))

    @precondition(open_answers)
    @rule(count=st.sampled_from([1, 3, 15, 50]))
    def step(self, count):
        self.rig.step(count)

    @precondition(open_answers)
    @rule(pick=st.integers(0, 100), fail_over=st.booleans())
    def cancel(self, pick, fail_over):
        answers = self.open_answers()
        answer = answers[pick % len(answers)]
        resume = tuple(choice.resume() for choice in answer.choices.values() if not choice.finish)
        self.rig.cancel(answer)
        self.cancelled.add(answer)
        assert answer.done
        if fail_over and not answer.request.resume:
            self.answers.append(self.rig.submit_request(replace(answer.request, resume=resume)))

    @precondition(lambda self: self.rig.core.slots.running)
    @rule(pick=st.integers(0, 100), evict=st.booleans())
    def preempt(self, pick, evict):
        core = self.rig.core
        core.decoder.overlaps = False  # as when the sampler's guard falls back: the step in flight lands
        self.rig.step()
        core.decoder.overlaps = self.overlaps
        if running := list(core.slots.running):
            core.slots.preempt(running[pick % len(running)])
        if evict:
            self.rig.evict_cache()

    @rule(pick=st.integers(0, 2))
    def evict_from_one_pool(self, pick):
        pools = self.rig.core.cache.pools
        self.rig.evict_cache([pools[pick % len(pools)]])

    @invariant()
    def limits_hold(self):
        self.rig.core.check_integrity()
        running = self.rig.core.slots.running
        in_slots = {sequence.job.sink for sequence in running}
        waiting = [answer.request for answer in self.open_answers() if answer not in in_slots]
        for flex in (False, True):
            assert sum(each.tenant.share.tenant == "c" for each in running if each.flex == flex) <= 2
            tenants = [request.share.tenant for request in waiting if request.flex == flex]
            assert self.rig.waiting_counter.by_tenant(flex=flex) == Counter(tenants)

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        self.rig.drain(max_steps=30_000)
        self.rig.core.close()
        for answer in self.answers:
            assert answer.done and not answer.late
            for choice in answer.choices.values():
                self.check_choice(answer, choice)
        for name, work in self.rig.core.queues.work().items():
            answers = [answer for answer in self.answers if answer.request.share.tenant == name]
            works = [astuple(choice.finish.work) for answer in answers for choice in answer.choices.values()]
            assert tuple(map(sum, zip(*works, strict=True))) == astuple(work)

    def check_choice(self, answer, choice):
        request, finish = answer.request, choice.finish
        resumed = sum(len(resume.tokens) for resume in request.resume if resume.choice == choice.index)
        prompt_scores, output = expected(request, finish.output_tokens, choice.index, stammer, **self.layers)
        assert choice.scored == output[resumed:]
        if answer in self.cancelled:
            return
        assert finish.reason in ("max_tokens", "max_shifts", "context_full")
        assert finish.reason != "max_tokens" or finish.output_tokens == request.max_tokens
        if request.prompt_logprobs and not resumed:
            assert [(entry.token, entry.logprob) for entry in choice.prompt_logprobs] == prompt_scores
        if choice.index == 0 and not request.resume:
            assert finish.work.prompt_tokens + finish.work.cached_tokens == len(request.prompt)


class OverlappingEngineMachine(EngineMachine):
    overlaps = True


TestEngine = EngineMachine.TestCase
TestOverlappingEngine = OverlappingEngineMachine.TestCase
TestEngine.settings = TestOverlappingEngine.settings = settings(max_examples=50, stateful_step_count=25)
