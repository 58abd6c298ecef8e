"""What passes between the gateway and a worker: frames, tensors, events and shared memory."""
