"""Calls, queues, batchers and ensembles: logic with no I/O."""
