"""The sections of a request's page, which the console and `trace --html` share.

Each module draws one section from a `RequestReport`, and page.py puts them in order.
"""
