"""Keeps traces and their history in SQLite and Redis, and captures in SQLite."""
