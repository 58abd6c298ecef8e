"""Faults that a model's file shows when it is read beside its config."""
