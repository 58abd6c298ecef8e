"""An observability-first gateway for Triton model repositories."""
