"""The file that --api-key-file names."""

import pytest

from clearspan.frontends.access import Access
from clearspan.settings import SettingError, Settings


def access(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    return Access(Settings(api_key_file=tmp_path / "keys"))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_comments_are_not_keys(tmp_path, ending, encoding):
    lines = ["#", "#retired", "  # Zoë's keys", "first", "", "second  # shop", "a#b", "#\fhidden"]
    keys = access(tmp_path, ending.join(lines).encode(encoding))

    tried = [b"#", b"#retired", b"retired", b"first", b"second", b"shop", b"a#b", b"a", b"hidden"]
    accepted = [key for key in tried if keys.check_key(b"Bearer " + key) is None]
    assert accepted == [b"first", b"second", b"a#b"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"# nothing yet\n", "holds no key"),
        (b"good\nsecret words\n", "on line 2"),
        ("secret\n".encode("utf-16"), "not UTF-8"),
        ("secret\n".encode("utf-16-le"), "on line 1"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(tmp_path, content, reason):
    with pytest.raises(SettingError, match=reason) as caught:
        access(tmp_path, content)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("line", ["//retired", ";retired"])
def test_a_comment_in_another_style_is_refused_and_not_taken_for_a_key(tmp_path, line):
    with pytest.raises(SettingError, match="line 2 looks like a comment"):
        access(tmp_path, f"key\n{line}".encode())


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_comment_after_a_key_is_its_name(tmp_path, ending, encoding):
    lines = ["a # shop ", "# heading", "b", "c\t#Zoë's lab", "d#e ## team #2", "f #", "a # again"]
    keys = access(tmp_path, ending.join(lines).encode(encoding))

    names = [keys.key_name(b"Bearer " + key) for key in (b"a", b"b", b"c", b"d#e", b"f", b"g")]
    assert names == ["shop", "", "Zoë's lab", "team #2", "", ""]
