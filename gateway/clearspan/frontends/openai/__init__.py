"""The OpenAI API.

`exchanges.py` serves the POST routes, and finds a request's model with `addressing.py`. A vLLM
model then gets the body as it is, and `passthrough.py` reads its reply.

Any other model with the tensors of Triton's vLLM backend, such as an ensemble, needs a translation:
`requests.py` reads the body, `tensors.py` makes the inputs, and `replies.py` writes the outputs.

`errors.py` writes failures, and `models.py` serves GET /v1/models.
"""
