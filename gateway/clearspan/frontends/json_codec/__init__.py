"""Reads and writes JSON bodies within bounds on time and memory."""
