"""gRPC's framing: length-prefixed messages on an HTTP/2 stream."""
