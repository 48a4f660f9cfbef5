"""Write metrics in Prometheus' text format, from templates that prometheus-client makes once.

Letting prometheus-client write a whole scrape takes 0.9 s of CPU for 1,000 tenants (67,000 lines). In the
ledger that would stall admissions. On a thread of the ingress it competes for the GIL, and delays every turn
of the event loop, and so every stream, by about 7 ms. This writer keeps the text of unchanged series and
yields between slices of the others: it takes 0.2 s for the first scrape, and 0.03 s if nothing has changed.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from serve_app.observability.metrics import METRICS, Labels, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SLICE_LINES = 200
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Exposition:
    def __init__(self, metrics: Sequence[Metric] = METRICS) -> None:
        self._metrics = metrics
        self._written: dict[str, dict[Labels, tuple[list[float], bytes]]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def render(self, values: Mapping[str, Mapping[Labels, list[float]]]) -> bytes:
        async with self._one_at_a_time:
            return b"".join(
                [await self._family(metric, values.get(metric.name, {})) for metric in self._metrics]
            )

    async def _family(self, metric: Metric, values: Mapping[Labels, list[float]]) -> bytes:
        before = self._written.get(metric.name, {})
        written = self._written[metric.name] = {}
        header, template = _template(metric)
        lines = 0
        for labels, value in list(values.items()):  # reports add series while this pauses
            if (known := before.get(labels)) and known[0] == value:
                written[labels] = known
                continue
            written[labels] = (value.copy(), _fill(template, metric, labels, value))
            lines += len(value)
            if lines >= _SLICE_LINES:
                lines = 0
                await asyncio.sleep(0)
        return header + b"".join([text for _, text in written.values()])


@dataclass
class _OneFamily(Collector):
    family: Family

    def collect(self) -> Iterable[Family]:
        return [self.family]


@cache
def _template(metric: Metric) -> tuple[bytes, str]:
    """The HELP and TYPE lines, and a series' lines with blanks: labels by name, and numbers by line."""
    name, blanks = "slotwise_" + metric.name, [f"%({label})s" for label in metric.labels]
    family: HistogramMetricFamily | CounterMetricFamily | GaugeMetricFamily
    if metric.kind == "histogram":
        family = HistogramMetricFamily(name, metric.meaning, labels=metric.labels)
        family.add_metric(blanks, [(bound, 0) for bound in (*map(floatToGoString, metric.bounds), "+Inf")], 0)
    else:
        kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
        family = kind(name, metric.meaning, labels=metric.labels)
        family.add_metric(blanks, 0)
    meaning, type_line, *lines = generate_latest(_OneFamily(family)).decode().splitlines(keepends=True)
    template = "".join(f"{line.rpartition(' ')[0]} %({number})r\n" for number, line in enumerate(lines))
    return (meaning + type_line).encode(), template


def _fill(template: str, metric: Metric, labels: Labels, value: list[float]) -> bytes:
    if metric.kind == "histogram":
        buckets = list(accumulate(value[:-1]))
        value = [*buckets, buckets[-1], value[-1]]  # then the count, and the sum
    blanks: dict[str, object] = {str(number): float(amount) for number, amount in enumerate(value)}
    blanks |= {name: text.translate(_ESCAPES) for name, text in zip(metric.labels, labels, strict=True)}
    return (template % blanks).encode()
