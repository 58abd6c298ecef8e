"""Ensembles: models whose steps are other models.

- `model.py` has the `Ensemble`, which finds the models of its steps and starts a run for each call.
- `graph.py` has the steps as the config wires them, and the algorithms on that graph.
- `plan.py` works out once what a set of requested outputs needs.
- `dataflow.py` decides, without I/O, what one request does next. Its docstring explains streams.
- `run.py` carries those decisions out as calls.
"""
