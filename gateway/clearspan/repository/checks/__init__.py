"""Checks of one model. Each takes a ModelSource, changes nothing, and yields findings."""
