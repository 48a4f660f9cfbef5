# Values that other readers of YAML take for numbers, dates or booleans.
alias: [007, 0x1F, 0o17, 1_000, no, on, 2027-06-30, .inf, 1e999, 42, 1.5, "true", modèle, 模型🦙]
revision: 0123456
replicas: 1:4
cache_salt: off
stop: [no, 010, "\n"]
request_timeout: 1e2
