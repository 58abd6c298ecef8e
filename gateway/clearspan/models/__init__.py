"""Loaded models, which take calls and give responses.

- `model.py` has the base class, through which every call starts and ends. Read it first.
- `local.py` runs calls in this server's workers, `ensemble/` runs them as a graph of other models,
  and `remote/` sends them to other servers.
- `validate_inputs.py` checks a request against the model's signature, and `sequence_inputs.py`
  explains a sequence's control or state that was sent as a tensor. `misspelt_outputs.py` explains
  an input that is missing because an earlier step misnamed its output.
- `cache.py` and `redis_cache.py` are the response caches.
- `deadlock.py` finds calls between models that wait for one another.
"""
