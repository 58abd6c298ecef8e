"""KServe v2 over gRPC.

- `listener.py` routes each call to an `Rpc` (`rpc.py`), which ends with trailers from `status.py`.
- `unary.py` serves ModelInfer, and `stream.py` ModelStreamInfer. Both build on `exchange.py`.
- `stream_order.py`, `stream_flow.py` and `open_sequences.py` decide for a stream, with no I/O.
- `messages.py`, `contents.py` and `large_requests.py` convert inference messages.
- `reflection.py` serves server reflection, and `descriptors.py` answers its requests.
- `methods.py` serves every other method: `fields.py` reads it, and `management.py` answers it.
"""
