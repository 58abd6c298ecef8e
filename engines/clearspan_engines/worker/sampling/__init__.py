"""Samples the stacks of calls that run long, from inside the worker's process.

`sampler.py` decides when to sample, on the watchdog's thread. It adds each sample to the `Profile`
of each call, and sends that just before the call ends. A sample stands for the time since the one
before it, and `probe.py` takes it in three steps:

1. `strands.py` reads the stack of each thread and task that works for a batch, and picks those
   that explain why the batch is not finished.
2. `clocks.py` says how much of the time each thread ran, and how much it waited for a core.
3. `held_gil.py` corrects the line if the sampler had to wait long for the GIL.
"""
