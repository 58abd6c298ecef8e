"""The worker process, which runs one instance of one model, or several that share weights.

`main.py` has its threads, and `context.py` puts its parts together. A batch takes this path:

1. `link.py` reads an Execute frame from the gateway, and `main.py` hands it to the executor.
2. `executor.py` makes a batch and its calls (`state.py`), and calls the engine (`engine.py`).
3. The engine runs the model. `instrument/` enters the model's tasks and threads in `ledger.py`.
4. The engine gives each response to `responder.py`, which has `output_checks.py` validate it and
   run the output detectors (`detectors/`). `backpressure.py` holds back a stream that is paused.
5. `link.py` writes the responses to the gateway, with the findings and logs of `reporter.py`.

Meanwhile `watchdog.py` ends the requests that can never be answered, and looks for stalls. Its
thread also runs `sampling/`, which gives each call that runs long a profile (`profile.py`).
"""
