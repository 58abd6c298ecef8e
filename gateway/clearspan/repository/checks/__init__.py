"""The detectors that judge a model by its files, before any of its code runs.

A check is a function that takes a ModelSource and yields findings. It changes nothing. An error
keeps the model from loading, and a warning does not. `clearspan serve` and `clearspan check` both
run CHECKS, through `reader.read_model`. A server runs them again after auto-complete, and then
reports only new errors and padding's warnings. They are skipped if part of the config could not be
read.

To add a check:

1. Write it in a file of its own here. name.py is the shortest example.
2. Import it below, and add it to CHECKS.
3. If no code fits, add one to clearspan_engines/findings/catalogue/configs.py, and run
   `clearspan explain --markdown > docs/findings.md`.
4. Test it in tests/unit/repository/test_checks.py. The `model_source` fixture needs no files.

A few detectors here are not in the list, because they run at another time:

- `check_placeholders`, `absent_config` and `check_versions` run while the config is being read,
  even if it is broken.
- wiring.py, connections.py, branches.py and `check_conditions` need the signatures of an ensemble's
  steps, so they run after those have been read or loaded.
- code.py runs only in `clearspan check`, since a server's workers meet the same faults themselves.
"""

from collections.abc import Callable, Iterable

from clearspan_engines.findings.finding import Finding

from ..model_source import ModelSource
from .backend import check_backend
from .conditions import check_condition_keys
from .devices import check_devices
from .files import check_files
from .ignored import check_ignored
from .mutes import check_mutes
from .name import check_name
from .padding import check_padding
from .ragged import check_ragged
from .remote import check_remote
from .scheduling import check_scheduling
from .sharing import check_sharing
from .tensors import check_tensors

# The order matters: the first error is the one that a failed load gives to its client.
CHECKS: list[Callable[[ModelSource], Iterable[Finding]]] = [
    check_name,
    check_backend,
    check_tensors,
    check_scheduling,
    check_padding,
    check_ragged,
    check_remote,
    check_devices,
    check_sharing,
    check_files,
    check_ignored,
    check_condition_keys,
    check_mutes,
]


def run_checks(source: ModelSource) -> list[Finding]:
    return [finding for check in CHECKS for finding in check(source)]
