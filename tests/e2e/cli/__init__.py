"""End-to-end tests of the debugging commands."""
