# promtool test rules deploy/prometheus/rules_test.yaml
# Each check lists every alert that is firing, so it also shows that the others are not.
rule_files: [rules.yaml]
evaluation_interval: 30s

tests:
  - name: a busy, healthy service is quiet
    interval: 1m
    input_series:
      - &up {series: 'up{job="slotwise"}', values: 1x60}
      - {series: slotwise_tenants_file_ok, values: 1x60}
      - {series: 'slotwise_slots{model="m", replica="r", state="decode"}', values: 16x60}
      - {series: 'slotwise_slots{model="m", replica="r", state="idle"}', values: 0x60}
      - {series: 'slotwise_waiting_requests{model="m", tenant="a"}', values: 0x60}
      - {series: 'slotwise_kv_blocks{model="m", replica="r", state="used"}', values: 50x60}
      - {series: 'slotwise_kv_blocks{model="m", replica="r", state="cached"}', values: 50x60}
      - {series: 'slotwise_step_age_seconds{model="m", replica="r"}', values: 2x60}
      - {series: 'slotwise_shift_loops_total{model="m", tenant="a"}', values: 0x60}
      - {series: 'slotwise_sampler_faults_total{model="m"}', values: 0x60}
      - {series: 'slotwise_context_shifts_total{model="m", tenant="a"}', values: 0+500x60}
      - {series: 'slotwise_shifts_per_request_count{model="m", tenant="a"}', values: 0+100x60}
      - {series: 'slotwise_requests_total{model="m", tenant="a", stop_reason="eos"}', values: 0+99x60}
      - {series: 'slotwise_requests_total{model="m", tenant="a", stop_reason="error"}', values: 0+1x60}
      - {series: 'slotwise_rejected_requests_total{model="m", tenant="a", reason="invalid"}', values: 0+99x60}
      - {series: 'slotwise_rejected_requests_total{tenant="a", reason="token_quota"}', values: 0+1x60}
      - {series: 'slotwise_time_to_first_token_seconds_bucket{model="m", le="5"}', values: 0+98x60}
      - {series: 'slotwise_time_to_first_token_seconds_bucket{model="m", le="10"}', values: 0+100x60}
      - {series: 'slotwise_time_to_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+100x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS[1h])', eval_time: 50m, exp_samples: []}

  - name: a target that fails, and then vanishes
    interval: 1m
    input_series:
      - {series: 'up{job="slotwise"}', values: 1 1 0 0 0 0 stale}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, tenant, replica) (ALERTS{alertstate="firing"})', eval_time: 3m}
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="SlotwiseDown"}', value: 1}]}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SlotwiseDown"}', value: 1}]}

  - name: one shift loop names its tenant, and clears; a restart of the counters is no loop
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_shift_loops_total{model="m", tenant="a"}', values: 0x9 1x20 0x20}
      - {series: 'slotwise_shift_loops_total{model="m", tenant="b"}', values: 0x50}
    alert_rule_test:
      - alertname: SlotwiseShiftLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, tenant: a}
            exp_annotations:
              summary: Requests of a to m are looping through context shifts.
              runbook: docs/alerts.md#slotwiseshiftloop
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - {expr: *firing, eval_time: 16m}
      - {expr: *firing, eval_time: 32m}

  - name: a new sampler fault fires, and an old one does not
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_sampler_faults_total{model="m"}', values: 1x29 2x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="SlotwiseSamplerFault"}', value: 1}]}

  - name: a request that shifts on and on, unguarded
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_context_shifts_total{model="m", tenant="a"}', values: 0+60x20}
      - {series: 'slotwise_shifts_per_request_count{model="m", tenant="a"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 9m
        exp_samples: [{labels: '{alertname="SlotwiseRunawayShifts", tenant="a"}', value: 1}]

  - name: a stall fires before the replica is replaced, and one slow step does not
    interval: 15s
    input_series:
      - *up
      - {series: 'slotwise_step_age_seconds{model="m", replica="stuck"}', values: 0+15x8 stale}
      - {series: 'slotwise_step_age_seconds{model="m", replica="slow"}', values: 0 5 20 35 0x8}
    promql_expr_test:
      - expr: *firing
        eval_time: 90s
        exp_samples: [{labels: '{alertname="SlotwiseEngineStalled", replica="stuck"}', value: 1}]
      - {expr: *firing, eval_time: 3m}

  - name: full slots with a queue, and a full pool on one replica
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_slots{model="m", replica="r", state="decode"}', values: 14x20}
      - {series: 'slotwise_slots{model="m", replica="r", state="prefill"}', values: 2x20}
      - {series: 'slotwise_slots{model="m", replica="r", state="idle"}', values: 0x20}
      - {series: 'slotwise_waiting_requests{model="m", tenant="a"}', values: 9x20}
      - {series: 'slotwise_tenant_slots{model="m", tenant="a"}', values: 16x20}
      - {series: 'slotwise_kv_blocks{model="m", replica="r", state="used"}', values: 95x20}
      - {series: 'slotwise_kv_blocks{model="m", replica="r", state="free"}', values: 5x20}
      - {series: 'slotwise_kv_blocks{model="m", replica="s", state="used"}', values: 0x20}
      - {series: 'slotwise_kv_blocks{model="m", replica="s", state="free"}', values: 100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="SlotwiseSlotsSaturated"}', value: 1}
          - {labels: '{alertname="SlotwiseKvSaturated", replica="r"}', value: 1}

  - name: a broken tenants file, until it is mended
    interval: 1m
    input_series:
      - *up
      - {series: slotwise_tenants_file_ok, values: 1 1 0 0 0 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="SlotwiseTenantsFileBroken"}', value: 1}]
      - {expr: *firing, eval_time: 5m}

  - name: an edit of the config that is not in force, until it is mended
    interval: 1m
    input_series:
      - *up
      - {series: slotwise_config_file_ok, values: 1 0x7 1}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="SlotwiseConfigNotInForce"}', value: 1}]
      - {expr: *firing, eval_time: 9m}

  - name: cold reads fire where they are most of the work, and not where they are few
    interval: 1m
    input_series:
      - {series: 'slotwise_replicas{model="m"}', values: 1x40}
      - {series: 'slotwise_cold_reads_total{model="m"}', values: 0+2x40}
      - {series: 'slotwise_cold_read_tokens_total{model="m"}', values: 0+9000x40}
      - {series: 'slotwise_tokens_total{model="m", kind="prompt"}', values: 0+10000x40}
      - {series: 'slotwise_cold_reads_total{model="n"}', values: 0+2x40}
      - {series: 'slotwise_cold_read_tokens_total{model="n"}', values: 0+9000x40}
      - {series: 'slotwise_tokens_total{model="n", kind="prompt"}', values: 0+90000x40}
    promql_expr_test:
      - expr: count by (model) (ALERTS{alertname="SlotwiseColdReads", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{model="m"}', value: 1}]

  - name: a full disk fires, and a database that restarts does not
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_usage_write_failures_total{destination="log"}', values: 0+60x20}
      - {series: 'slotwise_usage_write_failures_total{destination="database"}', values: 0 0 0 9x17}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="SlotwiseUsageWritesFailing"}', value: 1}]

  - name: budgets at four fifths, and one that is set to nothing
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_budget_used{tenant="a", budget="spend_per_month"}', values: 79 79 80x20}
      - {series: 'slotwise_budget_limit{tenant="a", budget="spend_per_month"}', values: 100x22}
      - {series: 'slotwise_budget_used{tenant="a", key="key_1", budget="tokens_per_day"}', values: 0 0 9x20}
      - {series: 'slotwise_budget_limit{tenant="a", key="key_1", budget="tokens_per_day"}', values: 10x22}
      - {series: 'slotwise_budget_used{tenant="shut", budget="tokens_per_day"}', values: 5x22}
      - {series: 'slotwise_budget_limit{tenant="shut", budget="tokens_per_day"}', values: 0x22}
    alert_rule_test:
      - {alertname: SlotwiseBudgetNearlySpent, eval_time: 1m}
      - alertname: SlotwiseBudgetNearlySpent
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, budget: spend_per_month}
            exp_annotations:
              summary: a has used 80% of its spend_per_month.
              runbook: docs/alerts.md#slotwisebudgetnearlyspent
          - exp_labels: {severity: warning, tenant: a, key: key_1, budget: tokens_per_day}
            exp_annotations:
              summary: Key key_1 of a has used 90% of its tokens_per_day.
              runbook: docs/alerts.md#slotwisebudgetnearlyspent

  - name: a throttled tenant is no failure of the service
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_rejected_requests_total{model="m", tenant="a", reason="request_quota"}', values: 0+60x20}
      - {series: 'slotwise_requests_total{model="m", tenant="a", stop_reason="eos"}', values: 0+10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="SlotwiseTenantThrottled", tenant="a"}', value: 1}]

  - name: a waiting tenant is starved only if nothing of its work moves
    interval: 15s
    input_series:
      - *up
      - {series: 'slotwise_waiting_requests{model="m", tenant="starved"}', values: 3x20}
      - {series: 'slotwise_tenant_slots{model="m", tenant="starved"}', values: 0x20}
      - {series: 'slotwise_tokens_total{model="m", tenant="starved", kind="output"}', values: 7x20}
      - {series: 'slotwise_waiting_requests{model="m", tenant="brief"}', values: 3x20}
      - {series: 'slotwise_tenant_slots{model="m", tenant="brief"}', values: 0x20}
      - {series: 'slotwise_tokens_total{model="m", tenant="brief", kind="output"}', values: 0+5x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="SlotwiseTenantStarved", tenant="starved"}', value: 1}]

  - name: one request in ten fails
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_requests_total{model="m", tenant="a", stop_reason="eos"}', values: 0+90x20}
      - {series: 'slotwise_requests_total{model="m", tenant="a", stop_reason="error"}', values: 0+10x20}
    alert_rule_test:
      - alertname: SlotwiseErrorRate
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations: {summary: 10% of requests to m fail., runbook: docs/alerts.md#slotwiseerrorrate}

  - name: with no replica every request is refused, and none ends in an error
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_rejected_requests_total{model="m", tenant="a", reason="unavailable"}', values: 0+10x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="SlotwiseErrorRate"}', value: 1}]}

  - name: one first token in ten is slow
    interval: 1m
    input_series:
      - *up
      - {series: 'slotwise_time_to_first_token_seconds_bucket{model="m", le="5"}', values: 0+90x20}
      - {series: 'slotwise_time_to_first_token_seconds_bucket{model="m", le="10"}', values: 0+100x20}
      - {series: 'slotwise_time_to_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="SlotwiseSlowFirstToken"}', value: 1}]}
