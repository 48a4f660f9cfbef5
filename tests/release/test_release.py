"""What each pinned release accepted and answered still holds. See README.md before changing a fixture."""

import hashlib
import json
import pkgutil
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.release import internals, observe
from tests.release.compare import differences, field_types

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/options.jsonl"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def running(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    with observe.servers(release, folder) as clients:
        yield SimpleNamespace(clients=clients, folder=folder)


def cases(path):
    found = [json.loads(line) for line in path.read_text().splitlines()]
    assert found
    return found


def assert_all_hold(path, run):
    """Run every case of a file, and report all that differ from their `pinned` part."""
    broken = []
    for number, case in enumerate(cases(path), start=1):
        pinned = case.pop("pinned")
        try:
            lines = differences(pinned, run(case))
        except (ValueError, AssertionError) as error:
            lines = [repr(error)]
        if lines:
            broken += [f"{path.name}:{number}: {json.dumps(case)[:300]}", *(f"    {line}" for line in lines)]
    if broken:
        pytest.fail("\n".join(broken), pytrace=False)


def test_config_files_mean_the_same(release):
    assert_all_hold(release / "config.jsonl", lambda case: observe.config_file(release / case["file"]))


def test_tenants_files_mean_the_same(release):
    assert_all_hold(release / "tenants.jsonl", lambda case: observe.tenants_file(release / case["file"]))


def test_flags_variables_and_keys_mean_the_same(release, tmp_path):
    assert_all_hold(release / "options.jsonl", lambda case: observe.option(case, tmp_path))


def test_sampler_dumps_replay(release):
    assert_all_hold(release / "dumps.jsonl", lambda case: observe.replay(release / case["file"]))


@pytest.mark.parametrize("group", ["answers", "settings", "errors"])
def test_requests_get_the_same_answers(release, running, group):
    assert_all_hold(release / f"{group}.jsonl", lambda case: observe.answer(running.clients, case))


def test_usage_records_keep_their_fields(release, running):
    for case in cases(release / "usage.jsonl"):
        pinned, record = case["pinned"], observe.usage_record(running.clients, case, running.folder)
        assert differences(field_types(pinned), field_types(record)) == []
        assert record["time"].endswith("Z") and datetime.fromisoformat(record["time"])
        varying = ("time", "request_id", "replica", "duration_s")
        assert differences({key: pinned[key] for key in pinned if key not in varying}, record) == []


def test_metrics_keep_their_types_and_labels(release, running):
    pinned = json.loads((release / "metrics.json").read_text())
    observe.cause_metrics(running.clients)
    try:
        internals.eventually(lambda: not differences(pinned, observe.metrics(running.clients)), timeout_s=20)
    except AssertionError:
        assert differences(pinned, observe.metrics(running.clients)) == []


def test_commands_keep_their_flags(release):
    for case in cases(release / "commands.jsonl"):
        status, output = observe.command(*case["command"], "--help")
        assert status == 0
        assert set(case["flags"]) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", output))


@pytest.mark.parametrize("by_variables", [False, True])
def test_chat_takes_its_server_and_key(running, by_variables):
    url = str(running.clients["keys"].base_url)
    variables = {"SLOTWISE_URL": url, "SLOTWISE_API_KEY": "acme"} if by_variables else {}
    flags = [] if by_variables else ["--url", url, "--api-key", "acme"]
    before = len(observe.usage_records(running.folder))
    flags += ["--model", "tuned", "--system", "Be brief."]
    assert observe.command("chat", *flags, stdin="Hello\n", variables=variables)[0] == 0
    records = observe.usage_records(running.folder)[before:]
    assert ("acme", "tuned") in [(record["tenant"], record["adapter"]) for record in records]


def test_a_new_key_comes_with_its_hash():
    status, output = observe.command("keys", "new", "acme")
    hashes = [f"sha256:{hashlib.sha256(word.encode()).hexdigest()}" for word in output.split()]
    assert status == 0 and any(text in output for text in hashes)


def test_a_wrong_file_exits_with_2(tmp_path):
    (tmp_path / "config.yaml").write_text("ctx-sise: 1")
    assert observe.command("check", tmp_path / "config.yaml")[0] == 2


def test_the_cache_folder_can_be_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTWISE_CACHE_DIR", str(tmp_path))
    assert internals.cache_root() == tmp_path


def test_the_serve_builder_keeps_its_name():
    assert callable(pkgutil.resolve_name("serve_app.cluster.application:build"))
