"""Triton's bindings take bytes wherever they take a string, and models pass tensors' elements."""


def as_text(value: object) -> str:
    """Raises UnicodeError for what no frame could hold."""
    return value.decode() if isinstance(value, bytes) else str(value).encode().decode()
