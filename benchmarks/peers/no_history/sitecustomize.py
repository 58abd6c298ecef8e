"""On PYTHONPATH, this takes the history out of clearspan, which has no such switch."""

import sys

if "worker/launch.py" not in sys.orig_argv[1]:
    from clearspan.storage.history.service import History

    assert History.add  # This fails if the method has been renamed.
    History.add = lambda self, records: None
