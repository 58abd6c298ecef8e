"""Fuzzes one parser. From tests/, with atheris installed: python -m parsers TARGET [SECONDS]"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["clearspan", "clearspan_engines"]):
    from .targets import TARGETS

if len(sys.argv) not in (2, 3) or sys.argv[1] not in TARGETS:
    sys.exit(f"{__doc__}\nThe targets are {', '.join(TARGETS)}.")
target, seeds = TARGETS[sys.argv[1]]
# It is kept, since an input that crashes is written there too.
corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-"))
for number, seed in enumerate(seeds):
    (corpus / f"seed-{number}").write_bytes(seed)
seconds = int(sys.argv[2]) if sys.argv[2:] else 600
options = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={corpus}/"]
atheris.Setup([sys.argv[0], *options, str(corpus)], target)
atheris.Fuzz()
