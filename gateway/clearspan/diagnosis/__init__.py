"""Detectors and explanations: pure functions over tensors and records."""
