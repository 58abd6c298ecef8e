"""All that an engine may import."""
