"""Keeps traces and captures, in SQLite and Redis."""
