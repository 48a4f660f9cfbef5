"""Launching each forward pass before the step before it is recorded: how often, and with the same tokens."""

import itertools
import random

import numpy as np
import pytest

from model_runtime.models.tokenizer import load_tokenizer
from model_runtime.settings import Grammar
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.sampling import Drawn
from tests.engine.fakes import SamplingDecoder, babble, expected, fake_rig, noise
from tests.tiny_models import write_tiny_model

# Each makes a draw depend on the token before it.
STATEFUL = {
    "grammar": {"grammar": Grammar("regex", "([a-c]{1,3} )+")},
    "penalties": {"repeat_penalty": 1.3, "frequency_penalty": 0.2},
    "DRY": {"dry_multiplier": 2, "dry_allowed_length": 1},
    "Mirostat": {"mirostat": 2, "mirostat_tau": 1},
    "bad_words": {"bad_words": ("ab", "ca", "b c")},
}


@pytest.fixture(scope="module")
def sampling_rig(tmp_path_factory):
    """Builds rigs whose model mostly says a, b, c or a space, and whose sampler is the reference."""
    vocabulary = Vocabulary(load_tokenizer(write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True)))
    mean_logits = np.array([9.0 * (text in (b"a", b"b", b"c", b" ")) for text in vocabulary.token_bytes])
    return lambda **options: fake_rig(
        model=mean_logits, decoder_class=SamplingDecoder, vocabulary=vocabulary, **options
    )


def overlapped_share(rig):
    return rig.core.decoder.overlapped_steps / len(rig.core.decoder.step_tokens)


@pytest.mark.parametrize("fields", STATEFUL.values(), ids=STATEFUL)
def test_a_draw_that_needs_the_last_token_overlaps_and_gives_the_same_tokens(sampling_rig, fields):
    def answers(rig):
        common = {"max_tokens": 50, "n_ctx": 32, "seed": 5}
        pair = [rig.submit(noise(20), **common, **extra) for extra in ({}, fields)]
        rig.drain()
        return [answer.scored for answer in pair]

    rig = sampling_rig(overlaps=True, speculation=False)
    plain, stateful = answers(rig)
    assert [plain, stateful] == answers(sampling_rig(speculation=False)) and plain != stateful
    assert (rig.core.decoder.placeholders, len(rig.core.decoder.step_tokens)) == (2 * 49, 50)


def serve_mixed_traffic(rig, streams, requests):
    """Each ending makes way for an arrival. Requests shift, stop at a string, or score their prompts."""
    rng, answers = random.Random(0), []
    for number in range(requests):
        rig.run_until(lambda: len(rig.core.jobs.open) < streams)
        fields = {"stop": ("cccc",), "n_ctx": 64, "prompt_logprobs": number % 7 == 0}
        for name, extra in STATEFUL.items():  # a quarter of the requests use each
            fields |= extra if (number + list(STATEFUL).index(name)) % 4 == 0 else {}
        prompt = noise(rng.randint(1, 40), number)
        answers.append(rig.submit(prompt, max_tokens=rng.randint(10, 120), seed=number, **fields))
    share = overlapped_share(rig)  # before the batch dwindles
    rig.drain()
    assert {answer.finish.reason for answer in answers} == {"stop", "max_tokens"}
    assert any(answer.finish.shifts for answer in answers)
    return share, [(answer.scored, answer.prompt_logprobs, answer.text) for answer in answers]


def test_mixed_traffic_overlaps_95_percent_of_its_steps_and_gets_the_same_answers(sampling_rig):
    options = {"slots": 16, "checked": False, "step_cost": lambda tokens: 0.006 + 0.00003 * tokens}
    share, answers = serve_mixed_traffic(sampling_rig(overlaps=True, **options), 16, 64)
    assert share >= 0.95
    assert serve_mixed_traffic(sampling_rig(**options), 16, 64) == (0, answers)


@pytest.mark.parametrize(("repeating", "worth_waiting"), [(0, False), (1, False), (40, True)])
def test_a_large_batch_gives_up_overlap_only_for_drafts_that_many_streams_gain_from(repeating, worth_waiting):
    def run(overlaps):
        rig = fake_rig(slots=80, blocks=1024, step_tokens=128, overlaps=overlaps, step_cost=lambda _: 0.01)
        rig.core.decoder.sample = lambda cells, draws: [
            Drawn(babble(draw.position % 5 if draw.seed < repeating else cell, 0))
            for cell, draw in zip(cells, draws, strict=True)
        ]
        answers = [rig.submit(noise(1, seed), max_tokens=60, seed=seed) for seed in range(64)]
        rig.drain()
        return rig.core, [answer.tokens for answer in answers]

    (serial, serial_tokens), (overlapping, tokens) = run(overlaps=False), run(overlaps=True)
    assert tokens == serial_tokens and (serial.speculator.accepted > 20) == bool(repeating)
    assert (overlapping.speculator.accepted > 100) == worth_waiting
    assert (overlapping.decoder.overlapped_steps < 59) == worth_waiting


def test_a_large_batch_that_turns_predictable_indexes_its_text_over_many_steps():
    def cycle_late(state, position):
        return babble(position % 5 if position > 40 else state, 0)

    sizes = {"window": 2048, "slots": 64, "blocks": 4096, "step_tokens": 2048}
    rig = fake_rig(
        **sizes, model=cycle_late, overlaps=True, step_cost=lambda _: 0.01, reads=False, checked=False
    )
    for seed in range(32):
        rig.submit(noise(1000, seed), max_tokens=400, seed=seed)
    indexed = [0]
    while rig.step():
        indexed.append(sum(sequence.drafter is not None for sequence in rig.core.slots.running))
    assert max(np.diff(indexed)) <= 9 and max(indexed) > 24 and rig.core.speculator.accepted


@pytest.mark.parametrize("fault_at", [1, 2, 9])
def test_the_reference_sampler_takes_over_in_the_middle_of_overlapped_steps(sampling_rig, fault_at):
    fields = {"max_tokens": 20} | STATEFUL["penalties"]
    rig, reviews = sampling_rig(overlaps=True, speculation=False), itertools.count(1)
    guard = rig.core.guard

    def review(step, draws, results):
        """Runs between a forward pass and its sampler. It finds a fault in a draw that had none."""
        if next(reviews) == fault_at:
            guard.check_at_start(lambda logits, draws: [Drawn(0, error="broken")] * len(draws), 64)

    guard.review = review
    assert rig.generate(noise(9), **fields).scored == sampling_rig().generate(noise(9), **fields).scored
    assert guard.faults and rig.core.decoder.overlapped_steps == fault_at


def test_a_request_that_is_cancelled_between_a_forward_pass_and_its_sampler_harms_no_other():
    rig = fake_rig(overlaps=True, step_tokens=8)
    first = rig.submit(noise(1), max_tokens=20)
    scoring, last = rig.submit(noise(60), prompt_logprobs=True), rig.submit(noise(2), max_tokens=20)
    job = next(iter(rig.core.jobs.open))

    def cancel_the_next(delta):
        first(delta)
        if len(first.tokens) == 3:
            rig.cancel(scoring)

    job.sink = cancel_the_next
    rig.drain()
    assert scoring.finish.reason == "cancelled" and not scoring.tokens and not scoring.late
    assert all(answer.scored == expected(answer.request, 20)[1] for answer in (first, last))
