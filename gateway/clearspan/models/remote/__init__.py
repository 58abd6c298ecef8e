"""Models that another KServe v2 server runs: a clearspan node, or a Triton.

- `model.py` turns each call into a gRPC call, and retries it where that is safe.
- `endpoints.py` resolves the servers' names, checks their health, and balances the load.
- `errors.py` turns a failed gRPC call into a finding.
"""
