version: 1
tenants: /etc/slotwise/tenants/tenants.yaml
usage_log: /proc/1/fd/1 # the container's output, which outlives the pod in your log store
log_file: /proc/1/fd/2
dump_dir: /cache/sampler-faults
ingress_replicas: "2:4" # at most one a pod, the head included
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    alias: [chat]
    kernels: cpu
    threads: 4 # all that a worker offers, so each replica has a pod to itself
    replicas: "2:8"
    request_timeout: 600
