"""The table of docs/metrics.md."""

from collections.abc import Iterator

from serve_app.observability.metrics import METRICS


def metrics() -> Iterator[tuple[str, ...]]:
    yield "Name", "Type", "Labels", "Meaning"
    for metric in METRICS:
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        yield f"`{metric.name}`", metric.kind, labels, metric.meaning
