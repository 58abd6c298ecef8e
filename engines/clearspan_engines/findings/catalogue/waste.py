"""Time and memory that a service keeps wasting, though every request succeeds."""
