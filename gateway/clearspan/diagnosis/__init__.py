"""Explains faults and slowness from tensors and traces, as data, as text and as a web page."""
