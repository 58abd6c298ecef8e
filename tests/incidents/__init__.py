"""Serving faults, each a small model repository, and their scorer (see README.md)."""
