"""The server's side of HTTP/2 (RFC 9113), on libnghttp2.

The library parses frames, decodes headers and enforces the protocol. This package decides when to
read, what to send next and when to give up on a client.

Bytes from the socket reach `Http2Connection`, which feeds them to `Http2Session`, the wrapper of
the library. The session reports what they meant to `Multiplexer`, which keeps an `Http2Stream` for
each request and passes its data to the stream's receiver. The receiver answers through the stream,
and `FrameWriter` lets the streams take turns at the socket.
"""
