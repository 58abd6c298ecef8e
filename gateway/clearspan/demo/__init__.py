"""Bundled models, some faulty on purpose, and the traffic that shows them off."""
