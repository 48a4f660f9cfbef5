# Two chat models and one for embeddings, on loopback and without keys:
#   slotwise serve --config deploy/examples/several-models.yaml
version: 1
threads: 2 # a model's key at the top is the default of all models
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    alias: [chat]
    replicas: "1:2"
    ctx_size: 4096
    temperature: 0.7
    min_p: 0.05

  # llama-server's sampler order and defaults. It starts on its first request, and stops when idle.
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    alias: [small]
    replicas: "0:1"
    preset: llama.cpp

  - model: sentence-transformers/all-MiniLM-L6-v2
    alias: [embed]
    threads: 1
