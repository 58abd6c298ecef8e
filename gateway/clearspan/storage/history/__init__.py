"""Summaries of traffic, which outlive the traces that they were made from."""
