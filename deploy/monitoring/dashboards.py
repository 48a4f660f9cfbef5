"""What each dashboard shows."""

from dataclasses import dataclass

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.monitoring.panels import Panel, board, figure, graph

MODELS = {"model": "slotwise_replicas"}
TENANTS = {**MODELS, "tenant": 'slotwise_tokens_total{model=~"$model"}'}
OUTPUT = 'kind="output"'


@dataclass(frozen=True, slots=True)
class Queries:
    """PromQL over the series that a dashboard's variables select."""

    selection: str

    def series(self, metric: str, where: str = "") -> str:
        return f"slotwise_{metric}{{{', '.join(filter(None, [self.selection, where]))}}}"

    def gauge(self, metric: str, where: str = "", by: str = "") -> str:
        return _sum(self.series(metric, where), by)

    def rate(self, metric: str, where: str = "", by: str = "") -> str:
        return _sum(f"rate({self.series(metric, where)}[$__rate_interval])", by)

    def count(self, metric: str, where: str = "", by: str = "") -> str:
        """Events in the dashboard's time range."""
        return f"round({_sum(f'increase({self.series(metric, where)}[$__range])', by)})"

    def quantile(self, quantile: float, histogram: str, by: str = "") -> str:
        buckets = self.rate(f"{histogram}_bucket", by=f"le, {by}" if by else "le")
        return f"histogram_quantile({quantile}, {buckets})"

    def percentiles(self, histogram: str) -> dict[str, str]:
        return {f"p{percent}": self.quantile(percent / 100, histogram) for percent in (50, 95, 99)}

    def cache_hit_ratio(self, by: str) -> str:
        cached = self.rate("tokens_total", 'kind="cached"', by)
        read = self.rate("tokens_total", 'kind=~"prompt|cached"', by)
        return f"{cached} / ({read} > 0)"

    def share(self, metric: str, where: str, by: str = "") -> str:
        return f"{self.gauge(metric, where, by)} / {self.gauge(metric, by=by)}"


def _sum(expression: str, by: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def _by_tenant(query: str) -> dict[str, str]:
    """There may be a thousand tenants, and a graph can show about ten."""
    return {"{{tenant}}": f"topk(10, {query})"}


def service() -> Dashboard:
    q = Queries('model=~"$model"')
    failed = q.rate("requests_total", 'stop_reason="error"')
    summary = [
        figure("Replicas", "Model replicas that are reporting.", "none", q.gauge("replicas")),
        figure("Requests", "Requests finished.", "reqps", q.rate("requests_total")),
        figure("Output", "Tokens generated.", "suffix: tok/s", q.rate("tokens_total", OUTPUT)),
        figure(
            "First token, p95",
            "From arrival to the first token, the queue included.",
            "s",
            q.quantile(0.95, "time_to_first_token_seconds"),
            red_from=5,
        ),
        figure(
            "Errors",
            "Share of finished requests that ended in an error.",
            "percentunit",
            f"{failed} / ({q.rate('requests_total')} > 0)",
            red_from=0.05,
        ),
        figure(
            "Ignored edits",
            "Of the tenants file and the config file, how many are not in force. The status page says why.",
            "none",
            "2 - min(slotwise_tenants_file_ok) - min(slotwise_config_file_ok)",
            red_from=1,
        ),
    ]
    latency = [
        graph(
            "Time to first token",
            "From arrival to the first token: the queue, then the prompt.",
            "s",
            q.percentiles("time_to_first_token_seconds"),
        ),
        graph(
            "Time per output token",
            "Each request's mean time between tokens. It grows with the batch.",
            "s",
            q.percentiles("time_per_output_token_seconds"),
        ),
        graph("Time in the queue", "From arrival to a slot.", "s", q.percentiles("queue_seconds")),
    ]
    throughput = [
        graph(
            "Tokens",
            "Prompt tokens computed, prompt tokens read from the cache, and tokens generated.",
            "suffix: tok/s",
            {"{{kind}}": q.rate("tokens_total", by="kind")},
        ),
        graph(
            "Requests by how they ended",
            "eos and stop are whole answers; all others were cut short.",
            "reqps",
            {"{{stop_reason}}": q.rate("requests_total", by="stop_reason")},
            stacked=True,
        ),
    ]
    trouble = [
        graph(
            "Refused requests",
            "Requests that never reached a slot, by reason.",
            "reqps",
            {"{{reason}}": q.rate("rejected_requests_total", by="reason")},
            stacked=True,
        ),
        graph(
            "Faults",
            "Failed requests, failovers, faults of the fast sampler, and failed writes of usage records.",
            "ops",
            {
                "errors": failed,
                "failovers": q.rate("failovers_total"),
                "sampler faults": q.rate("sampler_faults_total"),
                "failed usage writes": Queries("").rate("usage_write_failures_total"),
            },
        ),
        graph(
            "Replicas by model",
            "A flat top beside a growing queue means that the model has reached its maximum.",
            "none",
            {
                "{{model}}": q.gauge("replicas", by="model"),
                "{{model}}: ranks": q.gauge("ranks", by="model"),
            },
        ),
    ]
    lines = [summary, latency, throughput, trouble]
    return board("service", "Service", "Latency, throughput, errors and replicas.", MODELS, lines)


def slots_and_shifts() -> Dashboard:
    q = Queries('model=~"$model"')
    busy, used, replica = 'state!="idle"', 'state="used"', "{{model}} {{replica}}"
    summary = [
        figure(
            "Shift loops",
            "Requests in this time range that were ended for repeating themselves after a shift.",
            "none",
            q.count("shift_loops_total"),
            red_from=1,
        ),
        figure("Shifts", "Context shifts in this time range.", "short", q.count("context_shifts_total")),
        figure("Slots busy", "Across replicas.", "percentunit", q.share("slots", busy), red_from=0.95),
        figure("Waiting", "Requests without a slot.", "none", q.gauge("waiting_requests")),
        figure(
            "KV in use",
            "Blocks held by requests. Cached blocks count as free, since they give way at once.",
            "percentunit",
            q.share("kv_blocks", used),
            red_from=0.9,
        ),
        figure(
            "Oldest step",
            "Time since work last advanced, on the slowest replica. 0 when idle.",
            "s",
            f"max({q.series('step_age_seconds')})",
            red_from=30,
        ),
    ]
    shifts = [
        graph(
            "Shift loops by tenant",
            "Requests that the loop guard ended after they had shifted. Normally none.",
            "opm",
            _by_tenant(f"60 * {q.rate('shift_loops_total', by='tenant')}"),
        ),
        graph(
            "Shifts by tenant",
            "A high, flat line without shift loops is a request that runs on with its loop guard off.",
            "opm",
            _by_tenant(f"60 * {q.rate('context_shifts_total', by='tenant')}"),
        ),
        graph(
            "Shifts per request",
            "Among finished requests. Many shifts mean a window too small for the answers, or a loop.",
            "none",
            q.percentiles("shifts_per_request"),
        ),
    ]
    slots = [
        graph(
            "Slots",
            "Reading a prompt (prefill), generating (decode) or free (idle).",
            "none",
            {"{{state}}": q.gauge("slots", by="state")},
            stacked=True,
        ),
        graph(
            "Slots busy by replica",
            "Lines far apart mean uneven routing.",
            "percentunit",
            {replica: q.share("slots", busy, by="model, replica")},
        ),
        graph(
            "Step age by replica",
            "Time since work last advanced. A ramp is a stalled engine.",
            "s",
            {replica: q.gauge("step_age_seconds", by="model, replica")},
        ),
    ]
    memory = [
        graph(
            "KV blocks",
            "Held by requests (used), kept for reuse (cached) or empty (free).",
            "short",
            {"{{state}}": q.gauge("kv_blocks", by="state")},
            stacked=True,
        ),
        graph(
            "Cache hits",
            "Share of prompt tokens that were read from the cache.",
            "percentunit",
            {"{{model}}": q.cache_hit_ratio("model")},
        ),
        graph(
            "Preemptions",
            "Requests that gave up their blocks and were computed again. Many mean too small a pool.",
            "opm",
            {"{{model}}": f"60 * {q.rate('preemptions_total', by='model')}"},
        ),
    ]
    tiers = [
        graph(
            "Cache hits by tier",
            "Blocks that prompts found in the pool, in the host's memory or on disk.",
            "ops",
            {"{{tier}}": q.rate("cache_hit_blocks_total", by="tier")},
            stacked=True,
        ),
        graph(
            "Cold reads",
            "Long conversations that were read again from their start. Many call for --kv-offload-dir.",
            "opm",
            {"{{model}}": f"60 * {q.rate('cold_reads_total', by='model')}"},
        ),
        graph(
            "Tokens of cold reads",
            "The work that those take.",
            "ops",
            {"{{model}}": q.rate("cold_read_tokens_total", by="model")},
        ),
    ]
    lines = [summary, shifts, slots, memory, tiers]
    return board("slots", "Slots and shifts", "Slots, the KV pool, shifts and loops.", MODELS, lines)


def tenants() -> Dashboard:
    q = Queries('model=~"$model", tenant=~"$tenant"')
    waiting, holding = (q.gauge(name, by="model, tenant") for name in ("waiting_requests", "tenant_slots"))
    summary = [
        figure(
            "Starved tenants",
            "Tenants that have requests waiting for a model and hold none of its slots.",
            "none",
            f"sum(({waiting} > bool 0) * ({holding} == bool 0))",
            red_from=1,
        ),
        figure("Active tenants", "Tenants that hold a slot.", "none", f"sum({holding} > bool 0)"),
        figure(
            "Refused", "Requests refused in this time range.", "short", q.count("rejected_requests_total")
        ),
        figure("Output", "Tokens generated in this time range.", "short", q.count("tokens_total", OUTPUT)),
    ]
    fairness = [
        graph(
            "Slots held",
            "On a busy replica these follow the tenants' weights.",
            "none",
            _by_tenant(q.gauge("tenant_slots", by="tenant")),
            stacked=True,
        ),
        graph(
            "Waiting requests",
            "A tenant that is high here and absent from Slots held is starved.",
            "none",
            _by_tenant(q.gauge("waiting_requests", by="tenant")),
        ),
        graph(
            "Time in the queue, p95",
            "From arrival to a slot.",
            "s",
            _by_tenant(q.quantile(0.95, "queue_seconds", by="tenant")),
        ),
    ]
    use = [
        graph(
            "Output tokens",
            "For billing, use /v1/usage: these counters restart with the ledger.",
            "suffix: tok/s",
            _by_tenant(q.rate("tokens_total", OUTPUT, by="tenant")),
            stacked=True,
        ),
        graph(
            "Prompt tokens",
            "Computed, not read from the cache.",
            "suffix: tok/s",
            _by_tenant(q.rate("tokens_total", 'kind="prompt"', by="tenant")),
            stacked=True,
        ),
        graph(
            "Cache hits",
            "Share of prompt tokens read from the cache. Tenants never share cached blocks.",
            "percentunit",
            _by_tenant(q.cache_hit_ratio("tenant")),
        ),
    ]
    requests = [
        graph("Requests", "Requests finished.", "reqps", _by_tenant(q.rate("requests_total", by="tenant"))),
        graph(
            "Refused requests",
            "By the limit that refused them.",
            "reqps",
            {"{{tenant}}: {{reason}}": f"topk(10, {q.rate('rejected_requests_total', by='tenant, reason')})"},
        ),
        graph(
            "Time to first token, p95",
            "From arrival to the first token, the queue included.",
            "s",
            _by_tenant(q.quantile(0.95, "time_to_first_token_seconds", by="tenant")),
        ),
    ]
    description = (
        "Who uses the service, what it costs, who waits and who is refused. Graphs show the top ten."
    )
    return board("tenants", "Tenants", description, TENANTS, [summary, fairness, use, _costs(q), requests])


def _costs(q: Queries) -> list[Panel]:
    budgets = Queries('tenant=~"$tenant"')  # a budget covers all models
    used, limit = (budgets.gauge(name, by="tenant, key, budget") for name in ("budget_used", "budget_limit"))
    busy = Queries('model=~"$model"').rate("busy_seconds_total")
    return [
        graph(
            "Cost per hour",
            "At the models' prices, counted as requests end.",
            "short",
            _by_tenant(f"3600 * {q.rate('cost_total', by='tenant')}"),
            stacked=True,
        ),
        graph(
            "Devices in use",
            "Device seconds a second, counted as requests end. All tenants together make up the busy line.",
            "short",
            _by_tenant(q.rate("device_seconds_total", by="tenant")) | {"busy": busy},
        ),
        graph(
            "Budgets used",
            "Share of each budget that this day or month has used. At 100% requests are refused.",
            "percentunit",
            {"{{tenant}} {{key}}: {{budget}}": f"topk(10, {used} / ({limit} > 0))"},
        ),
    ]
