"""Starts, watches and talks to worker processes."""
