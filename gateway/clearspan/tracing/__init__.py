"""Records each request, counts findings, and writes the log."""
