tenants: tenants.yaml
usage_log: usage.jsonl
models:
  - model: ./decoder
    alias: tiny
    adapters: {tuned: ./lora}
    kernels: reference
    threads: 1
    slots: 4
    kv_tokens: 4096
    n_predict: 2
    max_output_tokens: 1000000
    stream_interval_ms: 0
  - {model: ./encoder, alias: embedder}
