version: 1
tenants:
  acme: &limits
    keys:
      - sha256:ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb
      - {hash: "SHA256:3E23E8160039594A33894F6564E1B1348BBD7A0088D42C4ACB73EEAED59C009D", name: laptop, expires: 2027-06-30}
      - {hash: "sha256:2e7d2c03a9507ae265ecf5b5356885a53393a2029d241394997265a1a25aefc6", expires: 2027-06-30T12:00:00+02:00}
      - {hash: "sha256:18ac3e7343f016890c510e93f935261169d9e3f565436429830faf0934f4f8e4", expires: 2027-06-30 12:00}
    weight: 2.5
    requests_per_minute: 600
    tokens_per_minute: "200000"
    max_slots: 4
    max_output_tokens: 2048
    models: [chat, embed]
  globex:
    <<: *limits
    keys: sha256:3f79bb7b435b05321651daefd374cdc681dc06faa65e374e38337b88ca046dea
    models: chat
  closed: {models: []}
  name.only@example:
  operator: {admin: true}
  prometheus: {metrics_only: true}
  gateway: {acts_for: [acme, globex]}
