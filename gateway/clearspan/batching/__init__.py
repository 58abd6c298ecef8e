"""The queues in front of a local model's instances. They have no clock and do no I/O.

- `scheduler.py` has the interface, which is also the plain FIFO. Read it first.
- `dynamic.py` is Triton's `dynamic_batching`, and `sequences.py` is its `sequence_batching`.
- `policy.py` decides, for both of them, whether a batch leaves now and who is in it.
- `padding.py` is the dynamic batcher under CLEARSPAN_PAD, and `padding_cost.py` learns what pays.
- `controls.py` makes the control and state tensors of a sequence's requests.
- `ordering.py` holds responses back for `preserve_ordering`.
"""
