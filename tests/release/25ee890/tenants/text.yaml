# Names that other readers of YAML take for numbers, dates or booleans.
tenants:
  007: {models: [007, 0x1F, 0o17, 1_000, 1:4, no, on, 2027-06-30, .inf, 1e999, 42, 1.5, "true", modèle, 模型🦙]}
  0x1F: {acts_for: [007, no]}
  no: {keys: [{hash: "sha256:ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb", name: 010}]}
  1.10:
  null:
  true:
