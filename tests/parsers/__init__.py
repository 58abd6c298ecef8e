"""Property tests of our own parsers, and a fuzzer that makes the same checks."""
