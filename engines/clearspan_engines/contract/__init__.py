"""What the gateway and its workers share: tensors, frames, events and findings."""
