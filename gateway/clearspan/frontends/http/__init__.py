"""Puts the KServe, OpenAI and debug routes on an HTTP port.

`listener.py` picks a handler for each request. Inference goes straight to an `Exchange`, and all
else goes through `asgi.py` to the FastAPI applications in `application.py`. `openapi/` describes
the routes of both kinds. `probes.py` has the health checks of the metrics port.
"""
