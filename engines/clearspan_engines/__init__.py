"""What runs in worker processes. Never imports the gateway."""
