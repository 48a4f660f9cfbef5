# A 70B model in FP8, whose 68 GiB of weights are split between two GPUs of 80 GB.
version: 1
tenants: /etc/slotwise/tenants/tenants.yaml
usage_log: /proc/1/fd/1 # the container's output, which outlives the pod in your log store
log_file: /proc/1/fd/2
dump_dir: /cache/sampler-faults
ingress_replicas: "2:3" # at most one a pod, the head included
models:
  - model: RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic
    alias: [chat]
    kernels: gpu
    tensor_parallel_size: 2
    ctx_size: 32768
    threads: 8
    replicas: "1:2"
    request_timeout: 600
