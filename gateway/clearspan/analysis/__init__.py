"""Explains a trace: its critical path, its baseline, and where it departs from another."""
