"""Ensembles: models whose steps are other models.

- `model.py` has the `Ensemble`, which finds the models of its steps and starts a run for each call.
- `graph.py` has the steps as the config wires them, and the algorithms on that graph.
- `plan.py` works out once what a set of requested outputs needs.
- `dataflow.py` decides, without I/O, what one request does next. Its docstring explains streams.
- `run.py` carries those decisions out as calls.

Only an ensemble whose steps have conditions uses the rest.

- `branching_plan.py` and `branching_dataflow.py` extend the plan and the dataflow to skip steps.
- `conditions.py` explains a condition that cannot be decided.
- `branches.py` works out what can happen on each branch, with the formulas of `logic.py`.
"""
