"""The messages between the gateway and the fork template, whose code is `worker/template.py`."""

from typing import Final

# `ps` and `top` show this name for the template. The kernel keeps 15 characters.
TEMPLATE_NAME: Final = "worker-template"
MAX_DESCRIPTORS: Final = 64

# The template sends this when it has imported everything.
READY: Final = b"R"
# It answers each request with one of these. It is outdated if the installed packages have changed.
FORKED: Final = b"F"
OUTDATED: Final = b"O"
