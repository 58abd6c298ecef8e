"""Listeners, TLS, HTTP/1.1, HTTP/2 and gRPC framing. Nothing here knows of models or traces."""
