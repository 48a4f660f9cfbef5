global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

scrape_configs:
  # One target, however many replicas there are: any ingress answers for the whole service.
  - job_name: slotwise
    authorization:
      credentials_file: /run/secrets/prometheus.key
    static_configs:
      - targets: [slotwise:8000]
