"""The gateway's side of the worker processes, each of which runs instances of one model.

- `pool.py` keeps a model's workers, and replaces those that die.
- `worker.py` loads one worker, and routes its frames.
- `instance.py` sends it batches, and passes its responses to their calls.
  `own_queue.py` counts the time that a call then waits inside the model.
- `bls.py` serves its calls to other models.
- `process.py` starts and reaps its process, and `frame_sender.py` writes to it.
- `shared_process.py` makes it a thread instead, if it shares weights. `connection.py` has the
  channels that both use.
- `template.py` has the process forked, and `adoption.py` makes it the gateway's child.
  `launcher.py` starts a new interpreter: the template, or a worker that cannot be forked.
- `crashes.py` explains a death. `hang_watch.py` finds a hang, from the samples of `activity.py` and
  by the rules in `hangs.py`.
- `load_report.py` logs a long load, and `load_progress.py` tells it from a stalled one.
  `retry_after.py` estimates when it will be over.
- `environment.py` finds the Python to run it with.
- `services.py` has what it needs from the rest of the gateway.
"""
