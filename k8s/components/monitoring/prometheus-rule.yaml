# Generated from deploy/prometheus/rules.yaml by `python -m deploy.monitoring`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: slotwise
spec:
  groups:
    - name: slotwise
      rules:
        - alert: SlotwiseDown
          expr: up{job="slotwise"} == 0 or absent(up{job="slotwise"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: Prometheus cannot read Slotwise's metrics, so no other alert can fire.
            runbook: docs/alerts.md#slotwisedown

        - alert: SlotwiseShiftLoop
          expr: sum by (namespace, model, tenant) (increase(slotwise_shift_loops_total[5m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Requests of {{ $labels.tenant }} to {{ $labels.model }} are looping through context shifts.
            runbook: docs/alerts.md#slotwiseshiftloop

        - alert: SlotwiseRunawayShifts
          expr: |
            sum by (namespace, model, tenant) (increase(slotwise_context_shifts_total[5m]))
            > 100 * (1 + sum by (namespace, model, tenant) (increase(slotwise_shifts_per_request_count[5m])))
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Requests of {{ $labels.tenant }} to {{ $labels.model }} shift over 100 times each.
            runbook: docs/alerts.md#slotwiserunawayshifts

        - alert: SlotwiseEngineStalled
          expr: max by (namespace, model, replica) (slotwise_step_age_seconds) > 30
          for: 30s
          labels: {severity: critical}
          annotations:
            summary: Replica {{ $labels.replica }} of {{ $labels.model }} has work and makes no progress.
            runbook: docs/alerts.md#slotwiseenginestalled

        - alert: SlotwiseSlotsSaturated
          expr: |
            sum by (namespace, model) (avg_over_time(slotwise_slots{state!="idle"}[2m]))
            / sum by (namespace, model) (avg_over_time(slotwise_slots[2m])) > 0.95
            and sum by (namespace, model) (max_over_time(slotwise_waiting_requests[2m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The slots of {{ $labels.model }} are full, and requests are waiting.
            runbook: docs/alerts.md#slotwiseslotssaturated

        - alert: SlotwiseKvSaturated
          expr: |
            sum by (namespace, model, replica) (avg_over_time(slotwise_kv_blocks{state="used"}[2m]))
            / sum by (namespace, model, replica) (avg_over_time(slotwise_kv_blocks[2m])) > 0.9
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              Requests hold {{ $value | humanizePercentage }} of the KV pool
              on replica {{ $labels.replica }} of {{ $labels.model }}.
            runbook: docs/alerts.md#slotwisekvsaturated

        - alert: SlotwiseSamplerFault
          expr: sum by (namespace, model) (increase(slotwise_sampler_faults_total[15m])) > 0
          labels: {severity: critical}
          annotations:
            summary: The fast sampler of {{ $labels.model }} failed its check against the reference.
            runbook: docs/alerts.md#slotwisesamplerfault

        - alert: SlotwiseTenantsFileBroken
          expr: min by (namespace) (slotwise_tenants_file_ok) == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: The tenants file is invalid and ignored, so its new keys and limits do not apply.
            runbook: docs/alerts.md#slotwisetenantsfilebroken

        - alert: SlotwiseConfigNotInForce
          expr: min by (namespace) (slotwise_config_file_ok) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: An edit of the config file is broken or takes a restart, so the server runs without it.
            runbook: docs/alerts.md#slotwiseconfignotinforce

        - alert: SlotwiseColdReads
          expr: |
            sum by (namespace, model) (rate(slotwise_cold_read_tokens_total[15m]))
              > 0.5 * sum by (namespace, model) (rate(slotwise_tokens_total{kind="prompt"}[15m]))
            and sum by (namespace, model) (increase(slotwise_cold_reads_total[15m])) > 10
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Most prompt work of {{ $labels.model }} reads long conversations again from their start.
            runbook: docs/alerts.md#slotwisecoldreads

        - alert: SlotwiseUsageWritesFailing
          expr: sum by (namespace, destination) (increase(slotwise_usage_write_failures_total[2m])) > 0
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: Usage records cannot be written to the {{ $labels.destination }}.
            runbook: docs/alerts.md#slotwiseusagewritesfailing

        - alert: SlotwiseBudgetNearlySpent
          expr: |
            max by (namespace, tenant, key, budget) (slotwise_budget_used / (slotwise_budget_limit > 0)) >= 0.8
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ with $labels.key }}Key {{ . }} of {{ end }}{{ $labels.tenant }} has used
              {{ $value | humanizePercentage }} of its {{ $labels.budget }}.
            runbook: docs/alerts.md#slotwisebudgetnearlyspent

        - alert: SlotwiseTenantThrottled
          expr: |
            sum by (namespace, tenant, reason) (
              rate(slotwise_rejected_requests_total{reason=~"request_quota|token_quota|tenant_queue"}[5m])
            ) > 0.1
          for: 10m
          labels: {severity: info}
          annotations:
            summary: Requests of {{ $labels.tenant }} keep being refused ({{ $labels.reason }}).
            runbook: docs/alerts.md#slotwisetenantthrottled

        - alert: SlotwiseTenantStarved
          expr: |
            sum by (namespace, model, tenant) (slotwise_waiting_requests) > 0
            unless sum by (namespace, model, tenant) (slotwise_tenant_slots) > 0
            unless sum by (namespace, model, tenant) (rate(slotwise_tokens_total[1m])) > 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: Requests of {{ $labels.tenant }} wait for {{ $labels.model }}, and none is being served.
            runbook: docs/alerts.md#slotwisetenantstarved

        - alert: SlotwiseErrorRate
          # Refusals that are the service's fault count too: with no replica, no request runs far enough to fail.
          expr: |
            sum by (namespace, model) (
              rate(slotwise_requests_total{stop_reason="error"}[5m])
              or rate(slotwise_rejected_requests_total{reason=~"overloaded|unavailable"}[5m])
            )
            / sum by (namespace, model) (
              rate(slotwise_requests_total[5m])
              or rate(slotwise_rejected_requests_total{reason=~"overloaded|unavailable"}[5m])
            ) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail."
            runbook: docs/alerts.md#slotwiseerrorrate

        - alert: SlotwiseSlowFirstToken
          expr: |
            histogram_quantile(
              0.95, sum by (namespace, model, le) (rate(slotwise_time_to_first_token_seconds_bucket[5m]))
            ) > 5
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: >-
              One request in twenty waits over {{ $value | humanizeDuration }} for a first token
              from {{ $labels.model }}.
            runbook: docs/alerts.md#slotwiseslowfirsttoken
