"""The self-check, its dumps and their replay."""

import json
import logging
import stat
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from model_runtime.sampling.self_check.agreement import disagreement
from model_runtime.sampling.self_check.backends import sample_function
from model_runtime.sampling.self_check.dumps import MAX_DUMPS, BadDump, Fault, load_fault, save_fault
from model_runtime.sampling.self_check.guard import SamplerGuard
from model_runtime.sampling.self_check.probes import probes
from slotwise_kernels.philox import uniform
from slotwise_kernels.reference.sampler import sample_row
from slotwise_kernels.sampling import NOT_FINITE, Chain, Draw, Drawn, Kind, Stage
from slotwise_kernels.sampling_table import pack_draws
from tests.sampling.support import first_draw, make_logits

SIZE = 1000
LOGITS = np.stack([make_logits("bf16", SIZE, seed) for seed in range(4)])
DRAWS = [first_draw(SIZE, seed=seed, top_p=0.9) for seed in range(4)]


@pytest.fixture(scope="module")
def fused():
    return sample_function("cpu", SIZE)


def decoder(sample, logits=LOGITS, overlaps=False):
    def launch(chunks, draws):
        return SimpleNamespace(result=lambda: sample(logits, draws), logits=lambda row: logits[row].copy())

    return SimpleNamespace(launch=launch, overlaps=overlaps)


def too_hot(sample):
    return lambda logits, draws: sample(logits / 2, draws)


def serve(guard, model, steps):
    for _ in range(steps):
        guard.overlaps(model)
        results = guard.launch(model, [], DRAWS).result()
        guard.wait()
    return results


def test_a_sound_sampler_stays_in_service(fused):
    guard = SamplerGuard(recheck_every=3, recheck_share=1e9)
    guard.check_at_start(fused, SIZE)
    serve(guard, decoder(fused), 20)
    assert guard.faults == 0 and guard.overlaps(decoder(fused, overlaps=True))


@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
def test_the_check_at_start_notices_any_stage_that_does_nothing(fused, kind):
    def without(draw):
        stages = [Stage(Kind.TEMPERATURE, 1) if stage.kind == kind else stage for stage in draw.chain.stages]
        return replace(draw, chain=replace(draw.chain, stages=tuple(stages)))

    guard = SamplerGuard()
    guard.check_at_start(lambda logits, draws: fused(logits, list(map(without, draws))), SIZE)
    assert guard.faults


@pytest.mark.parametrize(
    "lost", [{"mask": None}, {"bias": None}, {"choice": 0}, {"position": 0}, {"seed": 1}]
)
def test_the_check_at_start_notices_any_input_that_is_lost(fused, lost):
    guard = SamplerGuard()
    guard.check_at_start(lambda logits, draws: fused(logits, [replace(d, **lost) for d in draws]), SIZE)
    assert guard.faults


def test_a_fault_in_service_is_counted_logged_once_dumped_and_routed_around(fused, tmp_path, caplog):
    guard = SamplerGuard(tmp_path / "dumps", recheck_every=5, recheck_share=1e9)
    model = decoder(too_hot(fused), overlaps=True)
    assert serve(guard, model, 1) != fused(LOGITS, DRAWS) and guard.faults == 0
    assert serve(guard, model, 10) == fused(LOGITS, DRAWS)
    assert guard.faults == 1 and not guard.overlaps(model)
    (dump,) = (tmp_path / "dumps").iterdir()
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and str(dump) in record.getMessage()
    assert stat.S_IMODE(dump.stat().st_mode) == 0o600
    np.testing.assert_array_equal(load_fault(dump).logits, LOGITS[0])


def test_a_step_that_was_promised_overlap_still_draws_on_the_device(fused):
    guard, model = SamplerGuard(), decoder(too_hot(fused), overlaps=True)
    assert guard.overlaps(model)
    guard.check_at_start(too_hot(fused), SIZE)
    assert guard.launch(model, [], DRAWS).result() == too_hot(fused)(LOGITS, DRAWS)


def test_a_recheck_judges_the_draw_as_it_was_though_the_engine_reuses_it(fused, monkeypatch):
    guard, draws = SamplerGuard(recheck_every=1), [replace(DRAWS[0])]
    reused, judged = threading.Event(), []

    def judge_late(logits, draw, drawn):
        assert reused.wait(60)
        judged.append(draw)

    monkeypatch.setattr("model_runtime.sampling.self_check.guard.disagreement", judge_late)
    guard.launch(decoder(fused, LOGITS[:1]), [], draws).result()
    draws[0].position += 1
    reused.set()
    guard.wait()
    assert judged == DRAWS[:1]


def test_the_reference_can_be_forced(fused):
    guard = SamplerGuard(force_reference=True)
    assert serve(guard, decoder(too_hot(fused)), 1) == fused(LOGITS, DRAWS) and guard.faults == 0


def test_nan_logits_are_no_fault_but_a_false_claim_of_them_is(fused):
    poisoned = LOGITS.copy()
    poisoned[2, 5] = np.nan
    guard = SamplerGuard(recheck_share=1e9)
    assert [drawn.error for drawn in serve(guard, decoder(fused, poisoned), 1)] == [
        None,
        None,
        NOT_FINITE,
        None,
    ]
    assert guard.faults == 0
    serve(guard, decoder(lambda logits, draws: fused(poisoned, draws)), 1)
    assert guard.faults == 1


def test_a_folder_that_cannot_be_written_does_not_stop_the_fallback(fused, tmp_path, caplog):
    (tmp_path / "file").touch()
    guard = SamplerGuard(tmp_path / "file")
    guard.check_at_start(too_hot(fused), SIZE)
    assert guard.faults and "could not be saved" in caplog.text


@pytest.mark.parametrize(("distance", "forgiven"), [(1e-7, True), (1e-3, False)])
def test_only_rounding_at_a_boundary_is_forgiven(distance, forgiven):
    chance = uniform(1, 0, 0, 0)
    logits = np.log([chance + distance, 1 - chance - distance], dtype=np.float32)
    assert sample_row(logits, Draw(1, 0, 0)).token == 0
    assert (disagreement(logits, Draw(1, 0, 0), Drawn(1, candidates=2)) is None) == forgiven

    logits = np.log([0.2, 0.5, 0.3], dtype=np.float32)
    narrow, broad = (Draw(1, 0, 0, Chain((Stage(Kind.TOP_P, 0.8 + side * distance),))) for side in (-1, 1))
    assert (disagreement(logits, narrow, sample_row(logits, broad)) is None) == forgiven


@pytest.mark.parametrize("token", [-1, 0, SIZE])
def test_a_banned_or_impossible_token_is_never_forgiven(token):
    draw = first_draw(SIZE, ignore_eos=True)
    assert "banned" in disagreement(np.zeros(SIZE, np.float32), draw, Drawn(token, candidates=SIZE - 1))


def test_dumps_keep_the_whole_draw_and_are_bounded(fused, tmp_path):
    logits, draws = probes(SIZE)
    for row, draw, drawn in zip(logits, draws, fused(logits, draws), strict=True):
        loaded = load_fault(save_fault(Fault(row, draw, drawn, "why"), tmp_path))
        assert pack_draws([loaded.draw]) == pack_draws([draw])
        assert (loaded.drawn, loaded.reason) == (drawn, "why")
    for _ in range(MAX_DUMPS):
        last = save_fault(loaded, tmp_path)
    assert last is None and len(list(tmp_path.iterdir())) == MAX_DUMPS


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda arrays, about: about.update(version=2), "has version 2"),
        (lambda arrays, about: arrays.pop("logits"), "damaged.*logits"),
        (lambda arrays, about: arrays["seen.tokens"].fill(SIZE), "invalid edits"),
        (lambda arrays, about: arrays.update(mask=np.zeros(4, np.uint8)), "invalid mask"),
        (lambda arrays, about: about["draw"].update(scored_token=SIZE), "invalid counts"),
        (lambda arrays, about: about["chain"].update(stages=[["top_k", 0]]), "invalid stages"),
        (lambda arrays, about: about["chain"].update(stages=[["mirostat_2", 5, 1]]), "invalid mirostat_mu"),
    ],
)
def test_a_dump_that_the_kernels_could_not_trust_is_refused(tmp_path, damage, cause):
    logits, draws = probes(SIZE)
    path = save_fault(Fault(logits[0], draws[0], Drawn(1), "why"), tmp_path)
    with safe_open(path, "np") as file:
        arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        about = json.loads(file.metadata()["slotwise"])
    damage(arrays, about)
    save_file(arrays, path, {"slotwise": json.dumps(about)})
    with pytest.raises(BadDump, match=cause):
        load_fault(path)


def test_other_files_are_refused_by_name(tmp_path):
    (tmp_path / "notes").write_text("not a dump")
    for name in ("notes", "missing"):
        with pytest.raises(BadDump, match=name):
            load_fault(tmp_path / name)
