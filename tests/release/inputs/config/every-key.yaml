version: 1
host: 0.0.0.0
port: 9000
tenants: absent/tenants.yaml
api_keys: [example]
no_auth: false
cors_origins: [https://app.example]
allowed_hosts: [llm.example]
strict_fields: true
usage_log: logs/usage.jsonl
ray_address: auto
ingress_replicas: {min: 2, max: 4}
ingress_target_requests: 64
verbose: true
request_timeout: 30.5
models:
  - model: owner/embedder
  - model: owner/chat
    revision: v1
    aliases: [chat, assistant]
    ctx_size: 4096
    slots: 8
    kv_tokens: 65536
    step_tokens: 512
    weights: int4
    kernels: cpu
    threads: 2
    gpu_fraction: 0.5
    deterministic: true
    cuda_graphs: false
    reference_sampler: true
    speculation: false
    dump_dir: /var/dumps
    chat_template: chat.jinja
    n_predict: -1
    max_output_tokens: 8192
    request_timeout: 60
    stream_interval_ms: 10
    adapters:
      support: {source: owner/support, tenants: [acme]}
      legal: owner/legal
    adapter_memory_mb: 256
    replicas: "0:4"
    upscale_delay: 5
    downscale_delay: 60
    stall_timeout: 30
    preset: "llama.cpp"
    samplers: ["top_k", "temperature"]
    seed: 7
    temperature: 0.5
    dynatemp_range: 0.25
    dynatemp_exponent: 2.0
    top_k: 5
    top_p: 0.5
    min_p: 0.25
    typical_p: 0.5
    tfs_z: 0.5
    top_n_sigma: 2.0
    xtc_probability: 0.5
    xtc_threshold: 0.25
    min_keep: 2
    repeat_penalty: 1.5
    frequency_penalty: 0.5
    presence_penalty: 0.5
    repeat_last_n: 8
    dry_multiplier: 0.5
    dry_base: 2.0
    dry_allowed_length: 3
    dry_penalty_last_n: 8
    dry_sequence_breakers: ["x"]
    mirostat: 2
    mirostat_tau: 3.0
    mirostat_eta: 0.5
    logit_bias: [[5, 1.5]]
    bad_words: ["x"]
    ignore_eos: true
    min_tokens: 1
    grammar: "root ::= \"yes\""
    stop: ["END"]
    n: 2
    top_logprobs: 2
    post_sampling_probs: true
    return_tokens: true
    n_ctx: 256
    context_shift: false
    n_keep: 2
    n_discard: 16
    max_shifts: 3
    loop_guard: false
    truncation: "auto"
    grp_attn_n: 2
    grp_attn_w: 64
    cache_prompt: false
    cache_salt: "salt"
