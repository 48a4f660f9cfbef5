# Each key is its tenant's name.
tenants:
  admin:
    keys: [sha256:8c6976e5b5410415bde908bd4dee15dfb167a9c873fc4bb8a81f6f2ab448a918]
    admin: true
  acme:
    keys: [{hash: "sha256:822b33ad87c148a0a20a5ba7cd5ebcaa68d36a18e7aad165554903f52ca82757", name: laptop}]
    models: [tiny]
    max_output_tokens: 8
    requests_per_minute: 100000
    tokens_per_minute: 1000000
  frugal:
    keys: [sha256:d6cc2c9c88bec23dcd60fb6eae859527a0bae1a0336373022b723b82d9edc229]
    requests_per_minute: 1
  expired:
    keys: [{hash: "sha256:fa64ea1e82e1206f828ab2a02917c7e92accb98e3b95881a1b4ad52b914b66e3", expires: 2001-01-01}]
  scraper:
    keys: [sha256:7c09b62405a2c0917f8b7440599ce947d2dc40bc8ece294d8be99fd808b593f0]
    metrics_only: true
