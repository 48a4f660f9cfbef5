# Needs the Prometheus Operator, the Secret slotwise-metrics, and Grafana's dashboard sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service-monitor.yaml
  - prometheus-rule.yaml
  - ../../../deploy/grafana
