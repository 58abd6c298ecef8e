"""The worker process: its main loop, future ledger, output checks and log capture."""
