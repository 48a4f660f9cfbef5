apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: slotwise
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: slotwise}
  endpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: slotwise-metrics, key: key}
      # Every pod answers for the whole service, so scraping each would multiply every figure.
      # With the Service's address and without the pods' labels the targets are equal, and Prometheus keeps one.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_service_name, __meta_kubernetes_namespace]
          separator: .
          targetLabel: __address__
          replacement: $1.svc:8000
        - action: labeldrop
          regex: pod|container|node
