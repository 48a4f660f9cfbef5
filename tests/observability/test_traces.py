"""Traces, as an OTLP receiver gets them."""

import http.server
import threading

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from serve_app.observability.traces import start_tracing
from tests.api_fixtures import model_config, serving
from tests.local_server import eventually
from tests.tiny_models import write_tiny_model

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def receiver(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
        yield server
        server.shutdown()


def spans_of(receiver):
    exports = map(ExportTraceServiceRequest.FromString, receiver.bodies)
    return [
        span
        for each in exports
        for resource in each.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def test_a_callers_trace_is_continued_with_each_phase_and_no_text(receiver, tmp_path):
    body = {
        "messages": [{"role": "user", "content": "Marzipan"}],
        "max_tokens": 60,
        "n_ctx": 48,
        "ignore_eos": True,
    }
    with serving(model_config(write_tiny_model(tmp_path, tokenizer=True), "tiny")) as server:
        url = f"{server.url}/v1/chat/completions"
        answer = httpx.post(
            url, json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"}, timeout=300
        ).json()
        httpx.post(url, json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})  # not sampled
        assert "Nougat" in httpx.post(url, json=body | {"temperature": "Nougat"}).text
        eventually(lambda: len(spans_of(receiver)) == 7)

    spans = {span.name: span for span in spans_of(receiver) if span.trace_id.hex() == TRACE}
    root, phases = spans["chat tiny"], [spans[name] for name in ("admission", "queue", "prefill", "decode")]
    assert root.parent_span_id.hex() == PARENT
    assert {phase.parent_span_id for phase in phases} == {root.span_id}
    times = [time for phase in phases for time in (phase.start_time_unix_nano, phase.end_time_unix_nano)]
    assert times == sorted(times) and (times[0], times[-1]) == (
        root.start_time_unix_nano,
        root.end_time_unix_nano,
    )
    assert (times[-1] - times[-2]) / 1e6 == pytest.approx(answer["timings"]["predicted_ms"], abs=0.01)
    expected = {
        "gen_ai.usage.output_tokens": 60,
        "gen_ai.response.id": answer["id"],
        "gen_ai.request.model": "tiny",
    }
    assert expected.items() <= attributes(root).items()
    assert [(event.name, attributes(event)) for event in root.events] == [
        ("shift", {"count": answer["slotwise"]["shifts"]})
    ]
    (refused,) = (span for span in spans_of(receiver) if span.name == "POST /v1/chat/completions")
    assert attributes(refused)["http.response.status_code"] == 400
    assert not any(word in b"".join(receiver.bodies) for word in (b"Marzipan", b"Nougat"))


@pytest.mark.parametrize(
    "variables",
    [{"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}],
)
def test_traces_are_off_unless_the_variables_ask(receiver, monkeypatch, variables):
    start_tracing().close()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert start_tracing() is None
