"""The gRPC port's own HTTP/2: frame by frame, through gRPC's library, and part by part."""
