"""Puts the gateway together, runs it, and shuts it down.

- `lifecycle.py` has `run`, which is all of `clearspan serve`. Read it first.
- `assemble.py` makes the parts from the settings, and `gateway.py` lists them.
- `ports.py` opens the ports, and `draining.py` lets their last requests finish.
- `frontend_processes/` is --frontends. `console_process.py` is --ui, and `addresses.py` has its
  port and URLs. `child_output.py` reads what those processes print.
- `thread_watch.py` measures the workers' threads, and `memory_tuning.py` tunes this process.
- `exceptions.py` reports the exceptions that nothing else caught.
"""
