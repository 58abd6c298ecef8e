"""The FIFO, dynamic and sequence schedulers. They have no clock and do no I/O."""
