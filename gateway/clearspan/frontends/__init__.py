"""The front ends, which turn each wire format into messages for `core.Core`, and back.

There is a package for each protocol:

- `kserve_http/`, `kserve_grpc/` and `openai/` serve inference and management.
- `debug/` serves the CLI, and `scrape.py` serves Prometheus, with `worker_readings.py`.
- `http/` routes the requests of an HTTP port to those.

The rest is shared between protocols:

- `exchange.py` follows one inference request from start to end. Read it first.
- `inference.py` validates the parts of a request that every format has.
- `admission.py` limits the bytes in flight, and `access.py` and `certificates.py` say who may call.
- `origins.py` reads from the headers who a request's client is, and its trace context.
- `errors.py` words a finding for a client, and `wrong_port.py` helps one at the wrong port.
- `management.py`, `runtime_settings.py` and `server_state.py` answer all that is not inference.
- `management_failures.py` records those calls' failures. `json_response.py` is for FastAPI routes.
- `classification.py` and `shared_memory.py` are Triton's extensions of those names.
- `json_codec/` and `compression.py` decode bodies, and `offload/` moves large ones off the loop.
- `allocator.py` lets one large body reuse the memory of the last.
"""
