"""Models that another KServe v2 server runs: a clearspan node, or a Triton."""
