"""The OpenAPI document that GET /openapi.json serves. It is imported at the first request for it.

`document.py` walks the server's own route tables, and so gets each path, method and query
parameter from the code that serves it. What those tables do not hold is an `Operation`
(`operation.py`), in `kserve.py`, `openai.py`, `debug.py` or `metrics_port.py`. Each route needs
one. `schemas.py` derives JSON schemas from the server's msgspec structs and protobuf messages.
"""
