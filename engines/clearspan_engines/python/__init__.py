"""Runs a `model.py` that was written for Triton's Python backend."""
