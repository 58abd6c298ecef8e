"""Model statistics and Prometheus collectors."""
