# Every kind of tenant. No key has these hashes: replace each with the line from `slotwise keys new NAME`.
version: 1
tenants:
  interactive:
    keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000001"]
    weight: 4 # on a busy replica, four times the share of batch
    requests_per_minute: 600
    max_output_tokens: 4096
    models: [chat]
  batch:
    # In rotation: the old key ends by itself.
    keys:
      - {hash: "sha256:0000000000000000000000000000000000000000000000000000000000000002", name: new}
      - hash: "sha256:0000000000000000000000000000000000000000000000000000000000000003"
        name: old
        expires: 2027-06-30
    tokens_per_minute: 200000
    max_slots: 8
  gateway:
    keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000004"]
    acts_for: [interactive, batch]
  admin:
    keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000005"]
    admin: true
  prometheus:
    keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000006"]
    metrics_only: true
