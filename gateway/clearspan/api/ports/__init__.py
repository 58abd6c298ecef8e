"""What the HTTP and gRPC ports share: the socket, the limits on connections, and TLS."""
