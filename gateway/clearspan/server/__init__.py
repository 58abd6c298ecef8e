"""Puts the gateway together, runs it, and shuts it down.

- `lifecycle.py` has `run`, which is all of `clearspan serve`. Read it first.
- `assemble.py` makes the parts from the settings, and `gateway.py` lists them.
- `exceptions.py` reports the exceptions that nothing else caught.
"""
