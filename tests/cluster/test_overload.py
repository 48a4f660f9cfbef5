"""A real server with more requests than it can take: a starved replica, and a queue beside a new one."""

import asyncio
import contextlib
import threading
import time
from collections import Counter

import pytest

from benchmarks.tenant_load import ADMIN, allow_many_sockets, connect, write_tenants
from tests.cluster.levers import Stream, completion
from tests.servers import Server, wait_until

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def starved(process, seconds):
    """For that long, let the process run for only a hundredth of the time, as a very busy machine might."""
    enough = threading.Event()

    def throttle():
        end = time.monotonic() + seconds
        while time.monotonic() < end and not enough.is_set():
            process.suspend()
            enough.wait(1)
            process.resume()
            time.sleep(0.01)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        enough.set()
        thread.join()


def test_a_thousand_streams_outlast_a_starved_replica(tiny, tmp_path):
    tenants = [f"t{number}" for number in range(10)]
    file = write_tenants(tmp_path / "tenants.yaml", {name: {} for name in tenants})
    body = completion(stream=True, max_tokens=4, seed=1)

    async def burst(server):
        async with connect(server.url) as client:
            await client.post(ADMIN, "/v1/completions", body)
            with starved(server.replicas("model-")[0], seconds=75):  # twice the limit on silence, and more
                return await asyncio.gather(
                    *(client.post(name, "/v1/completions", body) for name in tenants * 100)
                )

    allow_many_sockets()
    with Server(tiny, "--tenants", file, "--threads", 1, key=f"key-{ADMIN}") as server:
        ends = Counter(str(answer.final.get("error", answer.status)) for answer in asyncio.run(burst(server)))
        assert ends == {"200": 1000}
        assert wait_until(lambda: server.metric("requests_total") == 1001, "the counts", 60)
        assert server.metric("failovers_total") == 0


def test_queued_requests_move_to_a_new_replica(tiny, levers):
    flags = ("--replicas", "1:2", "--upscale-delay", 1, "--slots", 2, "--threads", 1)
    with Server(tiny, *flags, env=levers.environment) as server:
        expected = Stream(server.client, seed=1).finished().text()
        with levers.holding():  # no request ends, so only a move can fill the new replica's slots
            streams = [Stream(server.client, seed=1) for _ in range(8)]
            wait_until(lambda: server.metric("slots", state="decode") == 4, "both replicas to be full")
        assert [stream.finished().text() for stream in streams] == [expected] * 8
        assert min(Counter(stream.details["replica"] for stream in streams).values()) >= 2
        wait_until(lambda: len(server.usage_records()) >= 9, "the records")
        ends = Counter((record["stop_reason"], record["failovers"]) for record in server.usage_records())
        assert ends == {("max_tokens", 0): 9}
