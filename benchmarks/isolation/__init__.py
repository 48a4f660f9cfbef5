"""How much one tenant's worst inputs slow another tenant, on a real server on Ray.

python -m benchmarks.isolation [--only NAME ...] [--model ID] [--embedding-model ID]

To add an input, add a `Row` to `ingress_rows.py` or `replica_rows.py`.
"""
