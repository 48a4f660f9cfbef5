# One model behind keys, as deploy/compose.yaml serves it. Any flag of `slotwise serve` is a key here.
version: 1
host: 0.0.0.0
tenants: /etc/slotwise/tenants/tenants.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
alias: [chat]
request_timeout: 600
