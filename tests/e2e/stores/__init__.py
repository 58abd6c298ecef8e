"""Tests of the trace stores."""
