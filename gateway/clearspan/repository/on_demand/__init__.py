"""--model-control-mode=on-demand: a model loads for its first request, and unloads when idle.

- `loader.py` keeps requests waiting while their model loads, and tells their traces so.
- `backoff.py` says when a failed load is worth another try.
- `discovery.py` learns which models there are, and their other names, without loading them.
- `unloader.py` watches how the loaded models are used, and how much memory they hold.
- `eviction.py` chooses which of them go. It has no clock and does no I/O.
"""
