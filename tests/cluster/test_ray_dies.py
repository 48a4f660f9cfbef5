"""Embedded Ray's own processes die, and nothing restarts them."""

import contextlib
import json
import sqlite3

import pytest

from tests.cluster.levers import Stream
from tests.servers import Server, is_alive, wait_until


@pytest.mark.parametrize("name", ["raylet", pytest.param("gcs_server", marks=pytest.mark.slow)])
def test_open_requests_leave_their_records(tiny, levers, tmp_path, name):
    usage_log, database = tmp_path / "usage.jsonl", tmp_path / "usage.db"
    flags = ("--usage-log", usage_log, "--database", f"sqlite:///{database}", "--threads", 1)
    env = levers.environment | {"SLOTWISE_STATE_DIR": str(tmp_path / "state")}

    def has_noted_output(stream):
        lines = (line for path in tmp_path.glob("state/spool/*/*") for line in path.read_text().splitlines())
        return any(stream.id in line and '"output":40' in line for line in lines)

    with Server(tiny, *flags, env=env) as server:
        ended = Stream(server.client).finished()
        with levers.holding():
            cut = [Stream(server.client).begun() for _ in range(3)]
            wait_until(lambda: all(map(has_noted_output, cut)), "the spool to be up to date", 60)
            processes = server.descendants()
            (victim,) = (process for process in processes if process.name() == name)
            victim.kill()
            assert server.process.wait(60) == 1
        assert f"Ray's {name} has died" in server.log and not any(map(is_alive, processes))
        printed = server.usage_records()

    expected = sorted([(ended.id, 120), *((stream.id, 40) for stream in cut)])
    for records in (printed, map(json.loads, usage_log.read_text().splitlines())):
        assert sorted((record["request_id"], record["tokens"]["output"]) for record in records) == expected
    with contextlib.closing(sqlite3.connect(database)) as connection:
        assert sorted(connection.execute("select request_id, output_tokens from usage_records")) == expected
