"""Clients of the debug API, for the CLI and the console.

`server.py` asks a running server. `folder.py` builds the same documents from a state folder.
"""
