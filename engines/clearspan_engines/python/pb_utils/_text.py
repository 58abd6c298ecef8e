"""Triton's bindings take bytes wherever they take a string, and models pass tensors' elements."""


def as_text(value: object) -> str:
    """Convert a value to text, or raise UnicodeError if no frame could hold it."""
    return value.decode() if isinstance(value, bytes) else str(value).encode().decode()
