"""docs/flags.md says what the settings say."""

import runpy
from itertools import groupby
from pathlib import Path

from clearspan.settings import FLAGS

DOCS = Path(__file__).parents[2] / "docs"


def test_the_flag_reference_is_current():
    page = runpy.run_path(str(DOCS / "generate_flags.py"))["page"]()
    is_current = (DOCS / "flags.md").read_text() == page
    assert is_current, "docs/flags.md is stale; run: python docs/generate_flags.py"


def test_the_flags_of_a_topic_are_declared_together():
    """Otherwise the page would have that topic's heading twice."""
    topics = [topic for topic, _ in groupby(flag.topic for flag in FLAGS)]
    assert len(topics) == len(set(topics))
