# Type checkers read this package (PEP 561). Python cannot import it, so it shadows nothing.
from clearspan_engines.python.pb_utils import *  # noqa: F403
