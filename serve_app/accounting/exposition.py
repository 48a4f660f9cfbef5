"""Metrics as Prometheus' text.

A thousand tenants make tens of thousands of lines, and prometheus-client takes microseconds for each.
So a series keeps its text until its value changes, and the rest is written in slices, between which the
ledger answers other calls.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from serve_app.accounting.metrics import METRICS, Labels, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SLICE_LINES = 200
_HEADER_LINES = 2  # HELP and TYPE

Series = tuple[Labels, list[float]]


class Exposition:
    def __init__(self) -> None:
        self._written: dict[str, dict[Labels, tuple[list[float], bytes]]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def render(self, values: Mapping[str, Mapping[Labels, list[float]]]) -> bytes:
        async with self._one_at_a_time:
            return b"".join([await self._family(metric, values.get(metric.name, {})) for metric in METRICS])

    async def _family(self, metric: Metric, values: Mapping[Labels, list[float]]) -> bytes:
        before = self._written.get(metric.name, {})
        written = self._written[metric.name] = {}
        changed: list[Series] = []
        for labels, value in values.items():
            if (known := before.get(labels)) and known[0] == value:
                written[labels] = known
            else:
                changed.append((labels, value.copy()))
        height = len(metric.bounds) + 3 if metric.bounds else 1  # with +Inf, count and sum
        step = _SLICE_LINES // height
        for start in range(0, len(changed), step):
            await asyncio.sleep(0)
            part = changed[start : start + step]
            lines = _text(metric, part).split(b"\n")[_HEADER_LINES:]
            for index, (labels, value) in enumerate(part):
                written[labels] = (value, b"\n".join(lines[index * height : (index + 1) * height]) + b"\n")
        return _text(metric, ()) + b"".join([text for _, text in written.values()])


@dataclass
class _OneFamily(Collector):
    family: Family

    def collect(self) -> Iterable[Family]:
        return [self.family]


def _text(metric: Metric, series: Sequence[Series]) -> bytes:
    name = "slotwise_" + metric.name
    if metric.kind == "histogram":
        histogram = HistogramMetricFamily(name, metric.meaning, labels=metric.labels)
        bounds = [*map(floatToGoString, metric.bounds), "+Inf"]
        for labels, (*counts, total) in series:
            histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return generate_latest(_OneFamily(histogram))
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family = kind(name, metric.meaning, labels=metric.labels)
    for labels, (value,) in series:
        family.add_metric(labels, value)
    return generate_latest(_OneFamily(family))
