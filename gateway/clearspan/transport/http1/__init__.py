"""The server's side of HTTP/1.1. It knows nothing of routes or models.

- `connection.py` orders the requests of one socket, and writes their responses. Read it first.
- `parser.py` turns bytes into the heads of `heads.py`, and `validation.py` checks them.
- `body.py` collects a body within its limit.
- `head_cache.py` and `write_batcher.py` save time on small requests.
"""
