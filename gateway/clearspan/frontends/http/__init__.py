"""Puts the KServe, OpenAI and debug routes on an HTTP port."""
