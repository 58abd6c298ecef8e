"""Watches a model's tasks, threads, printed output and spans, with no help from the model."""
