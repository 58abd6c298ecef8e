"""Records every request, and stores and finds the records."""
