"""Reads and writes JSON bodies within bounds on time and memory.

`documents.py` decodes whole bodies, and `tensors.py` converts tensor data. They use `depth.py` and
`structure.py`, which measure and cut JSON text without parsing it. `numbers.py` is the quick
way between the pieces of a large tensor and arrays.
"""
