"""Who may call, and how much: keys, the tenants file, and admission at the ingress."""
