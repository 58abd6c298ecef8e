"""Checks that both the gateway and its workers run, so that both give the same verdict."""
