"""End-to-end tests of `clearspan doctor`."""
