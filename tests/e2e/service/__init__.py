"""`stats` and `why --model`, on real servers with planted faults."""
