strict_fields: true
cors_origins: [https://app.example]
model: ./decoder
alias: tiny
kernels: reference
threads: 1
kv_tokens: 4096
