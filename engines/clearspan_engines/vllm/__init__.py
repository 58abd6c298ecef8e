"""The vLLM engine.

A call takes one of two paths. `runner.py` serves the tensors of Triton's vLLM backend, and
`serving.py` hands a request of the OpenAI API to vLLM's own serving layer. Both reach vLLM through
`library.py`, which tells the call's `Timeline` of each prompt that the engine is given.
"""
