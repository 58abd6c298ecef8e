"""Runs Python models inside a process that has other work, such as a test or `replay --step`.

A worker process may change anything for the rest of its life. An embedded worker is a guest:

- `runtime.py` runs the usual worker on one of the host's threads, and can stop all of its own.
- `memory_link.py` carries its frames through queues, so it opens no descriptor.
- `host.py` keeps the hooks installed for just as long as some model is loaded.
- `imports.py` gives each model its own modules and its own entries of `sys.path`.
"""
