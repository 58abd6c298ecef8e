"""Faults that can be known from a repository's files."""
