"""Triton's URL forms."""

import pytest

from clearspan.parse_values import is_url
from clearspan.repository.object_storage.urls import BucketUrl, parse_url


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://b", BucketUrl("s3", "b")),
        ("s3://my.bucket//a//b c/", BucketUrl("s3", "my.bucket", "a/b c")),
        ("s3://minio:9000/b/a", BucketUrl("s3", "b", "a", "http://minio:9000")),
        ("s3://http://minio:9000/b", BucketUrl("s3", "b", "", "http://minio:9000")),
        ("s3://https://s3.example:443/b/a", BucketUrl("s3", "b", "a", "https://s3.example:443")),
        ("s3://https://s3.example/b/a", BucketUrl("s3", "b", "a", "https://s3.example")),
        ("s3://[::1]:9000/b/a:1", BucketUrl("s3", "b", "a:1", "http://[::1]:9000")),
        ("gs://my_bucket/a/b@2", BucketUrl("gs", "my_bucket", "a/b@2")),
        ("as://acct/c/a/b", BucketUrl("as", "c", "a/b", account="acct")),
        ("as://acct.blob.core.windows.net/c?sig=x/y", BucketUrl("as", "c", account="acct")),
    ],
)
def test_each_form_is_read(text, expected):
    assert is_url(text)
    assert parse_url(text) == expected


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("s3://", "s3://BUCKET/PATH"),
        ("s3://host:9000", "s3://HOST:PORT/BUCKET"),
        ("s3://host:99999/b", "s3://HOST:PORT/BUCKET"),
        ("s3://id:SEC/RET@host:9000/b", "s3://HOST:PORT/BUCKET"),
        ("s3://id:SECRET@host:9000/b", "not in the URL"),
        ("s3://../b", "s3://BUCKET/PATH"),
        ("s3://b/a/../c", "`..`"),
        ("gs://b/a\x1b", "control"),
        ("as://account", "as://ACCOUNT/CONTAINER/PATH"),
        ("https://host/b?sig=SECRET", "s3://, gs:// or as://"),
    ],
)
def test_a_bad_url_gets_advice_and_is_not_quoted(text, advice):
    with pytest.raises(ValueError, match=advice) as raised:
        parse_url(text)
    assert "SEC" not in str(raised.value)


def test_messages_show_a_url_without_its_server_or_query():
    assert parse_url("s3://https://host:1/b/a/").of("m/1") == "s3://b/a/m/1"
    assert str(parse_url("as://acct/c/a?sig=SECRET")) == "as://acct/c/a"


def test_a_folder_is_not_a_url():
    assert not any(map(is_url, ["models", "/srv/s3://b", "./s3://b", "c:/models"]))
