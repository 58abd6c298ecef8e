"""The OpenAI API, as a translation to and from the tensors of a vLLM model.

`exchanges.py` serves the POST routes. It reads a body with `requests.py`, makes the model's inputs
with `tensors.py`, and writes the outputs with `replies.py` or a failure with `errors.py`.
`models.py` serves GET /v1/models.
"""
