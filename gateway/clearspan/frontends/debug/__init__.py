"""The read-only debug API, which the CLI is a client of."""
