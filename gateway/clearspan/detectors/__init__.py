"""The detectors that inspect a finished call."""
