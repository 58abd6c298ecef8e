"""A sampling profiler for calls that run long, inside the worker's process.

`sampler.py` decides when to sample, on the watchdog's thread. It adds each sample to the `Profile`
of each call, and sends that just before the call ends. A sample stands for the time since the one
before it, and `attribution.py` attributes that time to stacks in three steps:

1. `stack_reader.py` reads the stack of each thread and task that works for a batch, and picks those
   that explain why the batch is not finished.
2. `clocks.py` says how much of the time each thread ran, and how much it waited for a core.
3. `held_gil.py` infers the line to blame if C code kept the sampler from the GIL.

Nothing here may refer to a live frame or coroutine of the model's. `../snapshots.py` explains why,
and supplies copies.
"""
