"""Runs captured requests again: through a server, or one step in this process."""
