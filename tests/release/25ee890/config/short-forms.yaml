version: "1"
host: 0.0.0.0
No-Auth: TRUE
CTX-SIZE: "2048"
temp: .5
revision: ~
n-gpu-layers: 99
models:
  - owner/first
  - &second {model: ./second.gguf, parallel: auto, threads: -1, replicas: 2, no_context_shift: true}
  - <<: *second
    alias: third, fourth
    temp: 0
    lora: owner/tuned
    logit_bias: {5: -100, "6": 1.5}
    grammar: |
      root ::= "yes" | "no"
