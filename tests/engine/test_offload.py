"""The cache's lower tiers: what comes back from them, what never does, and that no step waits for them."""

import stat
import threading
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from model_runtime.engine import offloading
from model_runtime.engine.kv.offload.folder import FolderTier
from model_runtime.engine.kv.offload.tiers import HostTier, Name
from model_runtime.options import RuntimeOptions
from model_runtime.request import Share
from model_runtime.startup.build import build_core
from tests.engine.fakes import expected, fake_rig, noise
from tests.engine.rig import Rig
from tests.engine.test_long_conversations import LAYERS, SHIFT, computed
from tests.engine.test_real_kernels import prompt_of
from tests.tiny_models import write_tiny_model

HISTORY = noise(500)


def folder_rig(folder, identity="model", max_bytes=10**6, **options):
    return fake_rig(tiers=[FolderTier(folder, max_bytes, "model", identity)], **options)


def stored(folder):
    return sorted(folder.glob("v1/*/*/*"))


def talk_and_stop(rig, **fields):
    answer = rig.generate(HISTORY, **SHIFT | fields)
    rig.core.close()
    return answer


@pytest.mark.parametrize("layers", LAYERS)
def test_a_conversation_resumes_from_the_folder_after_a_restart(tmp_path, layers):
    pools, reference = LAYERS[layers]
    first = talk_and_stop(folder_rig(tmp_path, **pools), max_tokens=40)
    rig = folder_rig(tmp_path, **pools)
    second = rig.generate(HISTORY + first.tokens + noise(9), **SHIFT)
    assert (computed(second) <= 9 + 16, second.scored) == (True, expected(second.request, 8, **reference)[1])
    assert set(rig.core.offloading.hit_blocks) == {"disk"}
    assert (rig.core.slots.pool_hit_blocks, rig.core.slots.cold_reads) == (0, 0)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "v1").rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize("change", [{"identity": "other"}, {"tenant": "other"}, {"cache_salt": "a"}])
def test_blocks_of_other_weights_or_another_tenant_are_not_found(tmp_path, change):
    talk_and_stop(folder_rig(tmp_path))
    fields = dict(change)
    rig = folder_rig(tmp_path, fields.pop("identity", "model"))
    assert talk_and_stop(rig, **fields).finish.cached_tokens == 0


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped", "gone"])
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    first = talk_and_stop(folder_rig(tmp_path))
    rig, files = folder_rig(tmp_path), stored(tmp_path)
    contents = [path.read_bytes() for path in files]
    for path, own, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
        path.write_bytes({"flipped": bytes([own[0] ^ 1]) + own[1:], "cut": own[:50]}.get(damage, other))
        if damage == "gone":
            path.unlink()
    second = talk_and_stop(rig)
    assert (second.finish.cached_tokens, second.scored) == (0, first.scored)
    again = talk_and_stop(folder_rig(tmp_path))
    assert (again.finish.cached_tokens, again.scored) == (496, first.scored)


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_a_tier_is_bounded_and_a_flood_evicts_its_own(tmp_path, kind):
    tier = HostTier(1000) if kind == "host" else FolderTier(tmp_path, 1000, "model", "")
    names = [
        Name(tenant, "full", bytes([n]))
        for tenant, count in (("quiet", 4), ("flood", 99))
        for n in range(count)
    ]
    for name in names:
        tier.put(name, Share(name.tenant), np.zeros(96, np.uint8))
    assert [name for name in names if name in tier] == names[:4] + names[-6:]
    assert len(stored(tmp_path)) == (10 if kind == "disk" else 0)


def test_two_replicas_share_a_folder_and_a_dropped_tenant_leaves_all_of_it(tmp_path):
    stopped, rig = folder_rig(tmp_path), folder_rig(tmp_path)
    talk_and_stop(stopped, tenant="a")
    for tenant in "ab":
        rig.generate(HISTORY, tenant=tenant, **SHIFT)
    before = len(stored(tmp_path))
    rig.core.drop_cache("a", done := Future())
    done.result(60)
    assert len(stored(tmp_path)) == before // 3
    assert [rig.generate(HISTORY, tenant=tenant, **SHIFT).finish.cached_tokens for tenant in "ab"] == [0, 496]


def test_a_tier_that_is_slower_than_computing_is_passed_over():
    rig = fake_rig(tiers=[HostTier(10**6)])
    rig.generate(HISTORY, **SHIFT)
    for rig.load_bytes_per_s, cached in ((100, 0), (1e9, 496)):
        rig.evict_cache()
        assert rig.generate(HISTORY, **SHIFT).finish.cached_tokens == cached


def test_steps_go_on_while_a_load_hangs_and_its_request_then_computes(monkeypatch):
    tier, hanging, release = HostTier(10**6), threading.Event(), threading.Event()
    rig = fake_rig(tiers=[tier])
    first = rig.generate(HISTORY, **SHIFT)
    rig.evict_cache()
    get = tier.get
    monkeypatch.setattr(
        tier, "get", lambda *arguments: (hanging.set(), release.wait(60), get(*arguments))[-1]
    )
    waiting, other = rig.submit(HISTORY, **SHIFT), rig.submit(noise(9, seed=1), tenant="other")
    while not other.done:
        rig.core.step()
    assert hanging.wait(60) and not waiting.tokens
    monkeypatch.setattr(offloading, "STUCK_S", 0)
    while not waiting.done:
        rig.core.step()
    assert (waiting.finish.cached_tokens, waiting.scored) == (0, first.scored)
    release.set()
    rig.drain()


def test_a_block_that_is_reused_while_it_is_copied_is_not_saved(monkeypatch):
    rig = fake_rig(tiers=[tier := HostTier(10**6)])
    read = rig.core.decoder.read_entry
    monkeypatch.setattr(rig.core.decoder, "read_entry", lambda *entry: (rig.evict_cache(), read(*entry))[1])
    rig.generate(HISTORY, **SHIFT)
    assert not tier._contents


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "deepseek_v3"])
def test_real_blocks_and_states_come_back_bit_for_bit_but_not_for_another_cache_type(
    tmp_path, family, kernels
):
    model = write_tiny_model(tmp_path / "model", family, tokenizer=True)
    options = RuntimeOptions(
        model=str(model), kernels=kernels, threads=1, ctx_size=96, kv_offload_dir=tmp_path / "kv"
    )

    def after_a_start(options, turns=1):
        rig = Rig(build_core(options))
        answers = [rig.generate(prompt_of(300), **SHIFT) for _ in range(turns)]
        rig.core.close()
        return answers[-1]

    from_pool, from_folder = after_a_start(options, turns=2), after_a_start(options)
    assert (from_folder.finish.cached_tokens, from_folder.scored) == (288, from_pool.scored)
    if family == "llama":
        assert after_a_start(replace(options, kv_cache_dtype="int8")).finish.cached_tokens == 0
