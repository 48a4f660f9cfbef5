version: 1
tenants: /etc/slotwise/tenants/tenants.yaml
usage_log: /proc/1/fd/1 # the container's output, which outlives the pod in your log store
log_file: /proc/1/fd/2
dump_dir: /cache/sampler-faults
ingress_replicas: "2:5" # at most one a pod, the head included
models:
  - model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    alias: [chat]
    kernels: gpu
    threads: 4
    replicas: "1:4"
    request_timeout: 600
