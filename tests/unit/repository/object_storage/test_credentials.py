"""Triton's credentials, and what obstore is given. No client here sends a request."""

import json

import pytest

from clearspan.repository.object_storage.client import open_store
from clearspan.repository.object_storage.credentials import CredentialError, find_credentials
from clearspan.repository.object_storage.urls import parse_url

S3 = "s3://127.0.0.1:9/bucket/models"
KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hunter2"}


@pytest.fixture
def find(tmp_path):
    def find(url, file=None, **variables):
        if file is not None:
            text = file if isinstance(file, str) else json.dumps(file)
            (tmp_path / "credentials.json").write_text(text, encoding="utf-8")
            variables["TRITON_CLOUD_CREDENTIAL_PATH"] = str(tmp_path / "credentials.json")
        return find_credentials(parse_url(url), {"HOME": str(tmp_path), **variables})

    return find


def test_the_aws_variables_are_read_without_a_secrets_last_newline(find):
    found = find(S3, **KEYS, AWS_SESSION_TOKEN="token\n", AWS_DEFAULT_REGION="eu-west-1")

    assert found.options == {
        "access_key_id": "id",
        "secret_access_key": "hunter2",
        "token": "token",
        "region": "eu-west-1",
    }
    assert "hunter2" not in repr(found)


def test_the_files_of_aws_configure_are_read_and_variables_win(find, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\nregion=a\n[profile prod]\nregion = b\n")
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id=d\naws_secret_access_key=100%\n"
        "[prod]\r\naws_access_key_id = p\r\naws_secret_access_key = q\r\n"
    )

    assert list(find(S3).options.values()) == ["d", "100%", "a"]
    assert list(find(S3, AWS_PROFILE="prod").options.values()) == ["p", "q", "b"]
    assert list(find(S3, **KEYS).options.values()) == ["id", "hunter2", "a"]


@pytest.mark.parametrize(
    ("url", "key_id"),
    [("s3://a/x", "any"), ("s3://team/x", "team"), ("s3://team/prod/x", "prod"), (S3, "own")],
)
def test_the_files_longest_matching_name_wins_over_the_environment(find, url, key_id):
    names = {"s3://team/prod": "prod", "": "any", "s3://team": "team", S3: "own"}
    entries = {n: {"key_id": k, "secret_key": "s", "session_token": ""} for n, k in names.items()}

    found = find(url, "\ufeff" + json.dumps({"s3": entries}), **KEYS, AWS_SESSION_TOKEN="other")

    assert found.options == {"access_key_id": key_id, "secret_access_key": "s"}


@pytest.mark.parametrize(
    ("url", "given", "problem"),
    [
        (S3, {"file": '{\n"s3": hunter2'}, r"not JSON \(line 2\)"),
        (S3, {"file": ["hunter2"]}, "no entry"),
        (S3, {"file": {"s3": {"s3://other": {}}}}, "no entry"),
        (S3, {"file": {"s3": {"": "hunter2"}}}, "not an object of strings"),
        (S3, {"TRITON_CLOUD_CREDENTIAL_PATH": "/no/such/file"}, "No such file"),
        (S3, {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "only one"),
        (S3, KEYS | {"AWS_SESSION_TOKEN": "hunter2\nmore"}, "one line of ASCII"),
        (S3, {"AWS_PROFILE": "sso"}, "profile `sso` is missing"),
        ("gs://b", {"GOOGLE_APPLICATION_CREDENTIALS": '{"private_key": "hunter2"}'}, "key file"),
        ("as://a/c", {"AZURE_STORAGE_AUTH_TYPE": "hunter2"}, "auth type"),
    ],
)
def test_unusable_credentials_are_explained_and_not_quoted(find, url, given, problem):
    with pytest.raises(CredentialError, match=problem) as raised:
        find(url, **given)
    assert "hunter2" not in str(raised.value)


def test_google_gets_its_key_file(find, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", "http://127.0.0.1:9")
    key = tmp_path / "key.json"
    user = {"client_id": "a", "client_secret": "b", "refresh_token": "c"}
    key.write_text(json.dumps({"type": "authorized_user", **user}))
    url = "gs://bucket/models"

    found = find(url, {"gs": {"": "/no/such/file", "gs://bucket": str(key)}})

    assert found.options == find(url, GOOGLE_APPLICATION_CREDENTIALS=str(key)).options
    config = open_store(parse_url(url), found).config
    assert (config["bucket"], config["application_credentials"]) == ("bucket", str(key))


def test_azure_gets_its_account_and_key(find, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:9")
    url = "as://inurl/container/models"

    found = find(url, AZURE_STORAGE_ACCOUNT="named", AZURE_STORAGE_KEY='"a2V5"')

    expected = {"account_name": "named", "account_key": "a2V5", "container_name": "container"}
    assert expected.items() <= open_store(parse_url(url), found).config.items()


def test_azure_is_anonymous_unless_an_identity_is_asked_for(find):
    url = "as://inurl/container"
    identity = {"auth_type": "managed_identity", "client_id": "me", "account_key": "unused"}

    assert find(url).options == {"account_name": "inurl", "skip_signature": "true"}
    assert find(url, {"as": {"": identity}}).options == {"account_name": "inurl", "client_id": "me"}
