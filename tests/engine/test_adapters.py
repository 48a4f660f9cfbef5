"""Adapters load on demand, within their memory bound, and stall nobody."""

import threading
from collections import Counter

import torch

from model_runtime.errors import AdapterError
from slotwise_kernels.layers.spec import Adapter
from tests.engine.fakes import expected, fake_rig, noise

ADAPTER_BYTES = 2 * 4 * 16
NAMES = ("a", "bb", "ccc")  # the fake decoder tells them apart by length


class Shelf:
    """A rig with room for two adapters, whose files can be slow, changed or broken."""

    def __init__(self, **options):
        self.reads, self.version, self.readable = Counter(), 0, threading.Event()
        self.readable.set()
        readers = {name: lambda name=name: self.read(name) for name in (*NAMES, "broken", "huge", "odd")}
        self.rig = fake_rig(adapters=readers, adapter_bytes=2 * ADAPTER_BYTES, **options)
        self.news = threading.Semaphore(0)
        self.rig.core.adapters.wake = self.news.release

    def read(self, name):
        assert self.readable.wait(60)
        self.reads[name] += 1
        if name == "broken":
            raise AdapterError("it is for another base model")
        if name == "odd":
            raise OSError("/srv/lora is gone")
        matrix = torch.full((1, 999 if name == "huge" else 16), float(self.version))
        return Adapter({"layers.0.q": (matrix, matrix.T)})

    def finish(self, *answers):
        while not all(answer.done for answer in answers):
            # A step that only fails a request also reports nothing more to do.
            if not self.rig.step() and not all(answer.done for answer in answers):
                assert self.news.acquire(timeout=60)
            assert sum(self.rig.core.decoder.adapters.values()) <= 2 * ADAPTER_BYTES
        return answers[0]

    def generate(self, adapter):
        return self.finish(self.rig.submit(noise(40), adapter=adapter))


def test_adapters_mix_in_a_batch_and_share_no_cache():
    shelf = Shelf(overlaps=True)
    answers = [shelf.rig.submit(noise(40), adapter=name) for name in (None, *NAMES, *NAMES)]
    shelf.finish(*answers)
    assert all(answer.scored == expected(answer.request, 8)[1] for answer in answers)
    assert shelf.reads == Counter(NAMES)


def test_the_least_recently_used_is_evicted_and_its_cache_serves_the_same_weights_only():
    shelf = Shelf()
    cached = [shelf.generate(name).finish.cached_tokens for name in ("a", "bb", "a", "ccc", "a", "bb")]
    assert (cached, shelf.reads) == ([0, 0, 32, 0, 32, 32], {"a": 1, "bb": 2, "ccc": 1})
    shelf.version = 1
    assert shelf.generate("ccc").finish.cached_tokens == 0


def test_a_slow_load_stalls_nobody_and_can_be_cancelled():
    shelf = Shelf()
    shelf.generate("a")
    shelf.readable.clear()
    cancelled, patient = (shelf.rig.submit(noise(9), adapter="bb") for _ in range(2))
    assert shelf.generate(None).tokens and shelf.generate("a").tokens and not patient.tokens
    shelf.rig.cancel(cancelled)
    assert cancelled.finish.reason == "cancelled"
    shelf.readable.set()
    assert shelf.finish(patient).finish.reason == "max_tokens"
    shelf.rig.drain()


def test_adapters_that_are_always_busy_do_not_starve_another():
    shelf = Shelf(slots=8)
    rig = shelf.rig
    shelf.generate("a"), shelf.generate("bb")
    while shelf.news.acquire(blocking=False):
        pass
    starved = rig.submit(noise(9), adapter="ccc")
    for step in range(60):
        if step % 4 == 0:
            rig.submit(noise(9), adapter="a"), rig.submit(noise(9), adapter="bb")
        rig.step()
        assert step or shelf.news.acquire(timeout=60)
    assert starved.done


def test_an_unforeseen_error_is_for_the_log_alone(caplog):
    assert "/srv/lora" not in Shelf().generate("odd").finish.error
    assert "/srv/lora" in caplog.text


def test_an_unusable_adapter_fails_its_own_requests_with_the_reason():
    shelf = Shelf()
    assert "another base model" in shelf.generate("broken").finish.error
    assert "adapter_memory_mb" in shelf.generate("huge").finish.error
    assert shelf.generate("a").finish.reason == "max_tokens"
    shelf.rig.drain()
