version: 1
tenants: /etc/slotwise/tenants/tenants.yaml
ingress_replicas: "2:8"
models:
  - model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    alias: [chat]
    kernels: gpu
    threads: 4
    replicas: "1:4"
    request_timeout: 600
