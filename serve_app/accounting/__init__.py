"""What was used, across all replicas: the ledger, metrics and usage records."""
