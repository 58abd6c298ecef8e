"""The OpenAPI document that GET /openapi.json serves. It is imported at the first request for it.

`document.py` walks the server's own route tables, and so gets each path, method and query
parameter from the code that serves it. What those tables do not hold is an `Operation`
(`operation.py`), in `kserve.py`, `openai.py` or `debug.py`. `schemas.py` derives their JSON schemas
from msgspec structs and protobuf messages, where the server has such a type.
"""
