"""The history: small summaries of traffic, which outlive the traces that they were made from.

About once a second, `collector.py` reduces each model's finished requests to a `Summary`. That has
exact counts and latency sketches, for `clearspan stats`, and a uniform sample of the requests, for
`clearspan why --model`. Summaries merge, so `compaction.py` joins old ones into longer periods.
Beside them are the changes, such as loads and restarts.

`service.py` is the gateway's side, which writes. `source.py` reads, from any process.
"""
