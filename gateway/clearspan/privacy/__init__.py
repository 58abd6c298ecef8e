"""Masks what `--redact` and `--error-text=plain` keep out of traces and errors."""
