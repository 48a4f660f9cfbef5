"""The engine as other threads see it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from model_runtime.engine.engine import Engine
from model_runtime.errors import EngineStopped, InvalidRequest
from model_runtime.status import SlotStatus, TenantWork
from tests.engine.fakes import encode, expected, fake_core, noise, recite, small_cpu_cost
from tests.engine.rig import Answer, make_request

PATIENCE_S = 60


def submit(engine, prompt, **fields):
    answer = Answer(make_request(prompt, engine.window, **fields))
    answer.arrived = threading.Event()

    def sink(delta):
        answer(delta)
        if answer.done:
            answer.arrived.set()

    engine.submit(answer.request, sink)
    return answer


def finished(answer):
    assert answer.arrived.wait(PATIENCE_S)
    return answer


class Stall:
    """A step cost that blocks in one step, and then raises `error` if there is one."""

    def __init__(self, step, error=None):
        self.steps_left, self.error = step, error
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, tokens):
        self.steps_left -= 1
        if self.steps_left == 0:
            self.reached.set()
            assert self.released.wait(PATIENCE_S)
            if self.error:
                raise self.error
        return small_cpu_cost(tokens)


@pytest.fixture
def start():
    engines = []

    def start(**options):
        engines.append(Engine(fake_core(**options)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("overlaps", [False, True])
def test_many_threads_submit_cancel_and_watch(start, overlaps):
    engine = start(blocks=20, overlaps=overlaps)

    def client(number):
        answer = submit(engine, noise(30, number % 3), max_tokens=40, seed=number, tenant=str(number % 4))
        if number % 5 == 0:
            engine.cancel(answer.request.request_id)
        engine.status()
        return finished(answer)

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(client, range(60)))
    assert all(answer.scored == expected(answer.request, len(answer.tokens))[1] for answer in answers)
    status = engine.status()
    assert (status.slots, status.waiting, status.used_blocks, status.failure) == ((), {}, 0, None)
    assert sum(work.output_tokens for work in status.work.values()) == sum(len(a.tokens) for a in answers)


def test_a_stalled_step_shows_in_the_status_and_an_idle_engine_does_not(start):
    stall = Stall(step=31)
    engine = start(slots=1, step_cost=stall)
    running = submit(engine, noise(20), max_tokens=40, n_ctx=32, n_discard=10)
    assert stall.reached.wait(PATIENCE_S)
    waiting = submit(engine, noise(20))
    time.sleep(0.05)
    status = engine.status()
    assert status.step_age_s >= 0.05 and status.waiting == {"default": 1}
    assert status.slots == (
        SlotStatus(running.request.request_id, "default", "decode", 32, 20, 30, 4, 20, 26, 2),
    )
    assert status.work == {"default": TenantWork(20, 0, 30, 2)}
    stall.released.set()
    finished(waiting)
    assert engine.status().step_age_s == 0


def test_a_dead_engine_says_so_and_leaves_its_requests_fit_to_resume(start):
    stall = Stall(step=6, error=RuntimeError("CUDA error"))
    engine = start(slots=1, step_cost=stall, model=recite(encode("ok STOx and on")))
    running = submit(engine, noise(5), max_tokens=20, stop=("STOP",), n=3)
    assert stall.reached.wait(PATIENCE_S)
    unread = submit(engine, noise(5))
    stall.released.set()
    choices = [*finished(running).choices.values(), *finished(unread).choices.values()]
    assert all(choice.finish.reason == "error" and choice.finish.replica_failed for choice in choices)
    assert running.text == "ok "
    assert "CUDA error" in engine.status().failure
    with pytest.raises(EngineStopped):
        submit(engine, noise(5))


def test_a_deadline_wakes_an_idle_engine(start):
    answer = submit(start(), noise(5), max_slots=0, deadline=time.time() + 0.05)
    assert finished(answer).finish.reason == "timeout"


def test_a_refused_request_leaves_no_trace(start):
    engine = start()
    with pytest.raises(InvalidRequest):
        submit(engine, noise(5), logit_bias=((99999, 1.0),))
    assert engine.status().waiting == {}


def test_closing_cancels_what_is_open():
    engine = Engine(fake_core())
    answer = submit(engine, noise(5), max_tokens=10**9)
    engine.close()
    assert finished(answer).finish.reason == "cancelled"
    with pytest.raises(EngineStopped):
        submit(engine, noise(5))
