"""The HTTP, gRPC and debug front ends: wire formats in and out."""
