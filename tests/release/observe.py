"""Run one case and report what came of it. Recording stores the report, and a test compares it."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.release import internals
from tests.release.compare import field_types, walk
from tests.release.models import write_models

# Clients branch on these fields, so their values are pinned as well as their types.
_VALUES = re.compile(
    r"(^|\.)(object|role|type|code|param|status|model|model_name|model_version|owned_by|parent|finish_reason"
    r"|stop_reason|stop_type|stopping_word|ignored|adjusted\.\w+|function\.name|done|prompt_tokens)(\[\])?$"
)
_TRANSPORT_HEADERS = {"date", "server", "content-length", "transfer-encoding", "connection"}
_FIXED_HEADERS = {"content-type", "cache-control", "www-authenticate", "access-control-allow-origin"}
_PER_TOKEN = ("choices", "logprobs", "output_log_probs")
_LONG_STREAM = {"prompt": "Hello", "stream": True, "ignore_eos": True, "n_predict": 10**6}


def command(*argv, stdin="", variables=None):
    """The exit status and output of `slotwise ARGV`."""
    with (
        mock.patch.dict(os.environ, variables or {}),
        mock.patch("sys.stdin", io.StringIO(stdin)),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            status = internals.main([str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def config_file(path):
    status, output = command("check", path, "--print")
    assert status == 0, f"{path.name} no longer opens"
    return json.loads(output.replace(str(path.parent), "$FOLDER"))


def tenants_file(path):
    assert command("check", path)[0] == 0, f"{path.name} no longer opens"
    return internals.tenants_of(path)


def option(case, folder):
    """The config that a case's `flags`, `variables` and `file` give together, run in an empty folder."""
    (folder / "config.yaml").write_text(json.dumps(case.get("file", {})))
    with contextlib.chdir(folder):
        config = internals.config_of(case.get("flags", []), case.get("variables", {}))
    return json.loads(json.dumps(config).replace(str(folder.resolve()), "$FOLDER"))


def replay(dump):
    """What the reference sampler keeps after each stage, and the tokens drawn in service and now."""
    # In a process without Triton and Numba, whose samplers are slow to start and have tests of their own.
    script = "import sys; sys.modules.update(triton=None, numba=None); import serve_app.cli.__main__"
    argv = [sys.executable, "-c", script, "replay", dump]
    report = subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout
    stages = re.findall(r"^  (\S.*?)  +(\d+) \((\d+):", report, re.MULTILINE)
    return {
        "stages": [f"{stage}: {kept} kept, {likeliest} likeliest" for stage, kept, likeliest in stages],
        "tokens": dict(re.findall(r"^  (in service|reference) +token (\d+)", report, re.MULTILINE)),
    }


@contextlib.contextmanager
def servers(release, folder):
    """Start each config of the release's `servers` folder, and give an HTTP client for each by name."""
    shutil.copytree(release / "servers", folder, dirs_exist_ok=True)
    write_models(folder)
    with contextlib.ExitStack() as stack:
        clients = {}
        for name in ("keys", "open"):
            url = stack.enter_context(internals.serving(folder / f"{name}.yaml")).url
            client = clients[name] = stack.enter_context(httpx.Client(base_url=url, timeout=120))
            internals.eventually(lambda client=client: client.get("/health").status_code == 200)
        yield clients


def send(clients, case):
    """A tenant's key is its name."""
    method, path = case["route"].split()
    key = case.get("key", "admin" if "server" not in case else None)
    headers = ({"authorization": f"Bearer {key}"} if key else {}) | case.get("headers", {})
    content = json.dumps(case["body"]) if "body" in case else case.get("raw")
    return clients[case.get("server", "keys")].request(method, path, content=content, headers=headers)


@contextlib.contextmanager
def busy(clients):
    """Keep one request running, from the moment that `/slots` shows it."""
    admin = {"authorization": "Bearer admin"}
    with clients["keys"].stream("POST", "/completion", json=_LONG_STREAM, headers=admin) as response:
        request_id = response.headers["x-request-id"]
        internals.eventually(lambda: request_id in send(clients, {"route": "GET /slots"}).text)
        yield


def answer(clients, case):
    """A response's status and headers, the types of its fields, and the values of some."""
    with busy(clients) if case.get("busy") else contextlib.nullcontext():
        for _ in range(case.get("times", 1)):
            response = send(clients, case)
    body, values = _body(response), {}
    for path, value in walk(body):
        wanted = _VALUES.search(path) or path.startswith(tuple(case.get("pin", ())))
        if wanted and not isinstance(value, dict | list):
            values.setdefault(path, set()).add(json.dumps(value))
        elif wanted and value == []:
            values.setdefault(f"{path}[]", set())
    headers = {
        name: value if name in _FIXED_HEADERS else "present"
        for name, value in response.headers.items()
        if name not in _TRANSPORT_HEADERS
    }
    values = {path: [json.loads(text) for text in sorted(texts)] for path, texts in values.items()}
    return {"status": response.status_code, "headers": headers, "types": field_types(body), "values": values}


def _body(response):
    kind = response.headers.get("content-type", "")
    if not kind.startswith("text/event-stream"):
        return response.json() if "json" in kind else None
    data = re.findall(r"^data: (.*)\n\n", response.text, re.MULTILINE)
    events = [json.loads(text) for text in data if text != "[DONE]"]
    # How tokens are spread over events depends on the load, so nothing that follows from it is pinned.
    for part in (part for event in events for part in (event, *event.get("choices", ()))):
        if part.get("finish_reason", "") is None:
            del part["finish_reason"]
    last = {key: value for key, value in events[-1].items() if key not in _PER_TOKEN}
    return {"events": events, "last": last, "done": data[-1] == "[DONE]"}


def usage_records(folder):
    return [json.loads(line) for line in (folder / "usage.jsonl").read_text().splitlines()]


def usage_record(clients, case, folder):
    request_id = send(clients, case).headers["x-request-id"]
    return internals.eventually(lambda: [r for r in usage_records(folder) if r["request_id"] == request_id])[
        0
    ]


def metrics(clients):
    """Each metric's type, and for each of its samples the labels, with the values of the enumerated ones."""
    found = {}
    for family in text_string_to_metric_families(send(clients, {"route": "GET /metrics"}).text):
        samples = {}
        for sample in family.samples:
            labels = samples.setdefault(sample.name, {})
            for label, value in sample.labels.items():
                labels.setdefault(label, {}).update({value: 1} if label in ("le", "state", "kind") else {})
        found[family.name] = {"type": family.type, "samples": samples}
    return found


def cause_metrics(clients):
    """Give the metrics their series: a request that shifts its context, and one that is refused."""
    body = {"prompt": "Hello", "n_ctx": 32, "n_predict": 64, "ignore_eos": True}
    for sent in (body, body, {}):
        send(clients, {"route": "POST /completion", "body": sent})
