"""The sections of a request's page, which the console and `trace --html` share."""
