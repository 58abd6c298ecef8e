"""The detectors that run in a worker."""
