"""OpenTelemetry traces, set up by the standard OTEL_* variables. A span never holds a request's text.

An ingress writes a request's spans when it ends, from times that it and the replica have measured anyway.
"""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from model_runtime.errors import StartError
from model_runtime.request import Finish

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


@dataclass(slots=True)
class Trace:
    """What is noted while a request runs. Times are Unix nanoseconds."""

    began: int = field(default_factory=time.time_ns)
    admitted: int | None = None  # it has passed all checks, and goes to a replica
    attributes: dict[str, Any] = field(default_factory=dict)
    finishes: Iterable[Finish] = ()


class Tracing:
    def __init__(self, provider: "TracerProvider") -> None:
        self._provider, self._tracer = provider, provider.get_tracer("slotwise")

    def write(self, trace: Trace, name: str, headers: Mapping[str, str]) -> None:
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

        now, finishes = time.time_ns(), list(trace.finishes)
        root = self._tracer.start_span(name, extract(headers), SpanKind.SERVER, start_time=trace.began)
        if root.is_recording():
            root.set_attributes({key: value for key, value in trace.attributes.items() if value is not None})
            if trace.attributes.get("http.response.status_code", 0) >= 500:
                root.set_status(StatusCode.ERROR)
            within, admitted = set_span_in_context(root), trace.admitted or now
            self._tracer.start_span("admission", within, start_time=trace.began).end(admitted)
            if finishes:
                root.set_attribute("gen_ai.response.finish_reasons", [each.reason for each in finishes])
                # The choice that ended last. Its phases are laid back from now, since clocks may differ.
                last = finishes[-1]
                decode = max(now - int(last.output_s * 1e9), admitted)
                prefill = max(decode - int(last.prompt_s * 1e9), admitted)
                for phase, start, end in (
                    ("queue", admitted, prefill),
                    ("prefill", prefill, decode),
                    ("decode", decode, now),
                ):
                    self._tracer.start_span(
                        phase, within, attributes={"slotwise.replica": last.replica}, start_time=start
                    ).end(end)
                counts = {
                    "shift": sum(each.shifts for each in finishes),
                    "preemption": sum(each.preemptions for each in finishes),
                    "failover": max(each.failovers for each in finishes),
                }
                for event, count in counts.items():
                    if count:
                        root.add_event(event, {"count": count}, now)
        root.end(now)

    def close(self) -> None:
        """Blocks while it sends what is left."""
        self._provider.shutdown()


def start_tracing() -> Tracing | None:
    """None unless the variables ask for traces. The SDK is imported only then."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or exporter == "none"
    if is_disabled or not any(map(os.environ.get, _SWITCHES)):
        return None
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "slotwise"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(exporter)))
    return Tracing(provider)


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise StartError(f"OTEL_TRACES_EXPORTER is {name!r}; otlp, console and none are supported")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
