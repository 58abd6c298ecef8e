"""Makes models that can serve out of a `ModelSource`.

- `versions.py` loads each version of a model, or keeps one whose files are unchanged.
- `engines.py` starts the workers of a local model, and `warmup.py` runs its `model_warmup`.
- `remotes.py` connects a remote model.
- `ensembles.py` wires an ensemble to steps that are loaded already.
"""
