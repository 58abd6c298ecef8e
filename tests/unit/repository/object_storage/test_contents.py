"""Which keys become files."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.repository.object_storage.contents import Revision, split_listing
from clearspan.repository.object_storage.urls import parse_url
from clearspan_engines.findings.finding import Fault

URL = parse_url("s3://bucket/r")
EMPTY, FULL = Revision(0, 1, "a"), Revision(5, 1, "b")


def test_folder_markers_are_not_files():
    listing = [("r/m", EMPTY), ("r/m/1", EMPTY), ("r/m/1/a", FULL), ("r/m/1/a", EMPTY)]
    listing += [("r/m/2", FULL), ("r/m/2/b", EMPTY)]

    assert split_listing(URL, "m", listing) == ({"1/a": FULL, "2/b": EMPTY}, ["2"])


@pytest.mark.parametrize("key", ["r/m/../x", "r/m//etc/x", "/etc/x", "r/mx/a", "r/m/./a", "r/m/\0"])
def test_a_key_that_is_no_plain_path_is_refused(key):
    with pytest.raises(Fault, match="cannot be a file") as raised:
        split_listing(URL, "m", [(key, FULL)])
    assert raised.value.finding.message.isprintable()


PARTS = st.sampled_from(["a", "a", "b", "b", "...", "%2e%2e", "\\", "~", " ", "..", ".", ""])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(PARTS, min_size=1, max_size=3).map("/".join), max_size=4))
def test_the_files_of_any_listing_stay_inside_and_fit_together(paths):
    try:
        files, also_folders = split_listing(URL, "m", [(f"r/m/{path}", FULL) for path in paths])
    except Fault:
        assert any(os.path.normpath(f"/m/{path}") != f"/m/{path}" for path in paths)
        return
    assert {*files, *also_folders} == set(paths)
    for path in files:
        assert os.path.normpath(f"/m/{path}") == f"/m/{path}"
        assert not any(other.startswith(f"{path}/") for other in files)
