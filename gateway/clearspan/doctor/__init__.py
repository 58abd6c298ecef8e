"""`clearspan doctor`: checks that this machine can serve models.

`examination.py` runs the checks in order, and each gives a `CheckResult`. This process imports no
model library and never calls CUDA. Children with time limits do, so one that crashes or hangs
costs only its own check. `models/` holds the code that those children run.
"""
