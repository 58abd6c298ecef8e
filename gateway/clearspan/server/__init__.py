"""Puts the gateway together, runs it, and shuts it down."""
