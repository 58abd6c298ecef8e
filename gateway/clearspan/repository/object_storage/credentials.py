"""Finds a repository's credentials where Triton looks for them.

With TRITON_CLOUD_CREDENTIAL_PATH, they are the entry of that file whose name is the longest prefix
of the URL. Otherwise they are in the environment. No message here quotes a value.
"""

import configparser
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .urls import BucketUrl

CREDENTIAL_FILE = "TRITON_CLOUD_CREDENTIAL_PATH"
# For each scheme, this maps the fields of an entry in the credential file to their variables.
_VARIABLES = {
    "s3": {
        "key_id": "AWS_ACCESS_KEY_ID",
        "secret_key": "AWS_SECRET_ACCESS_KEY",
        "session_token": "AWS_SESSION_TOKEN",
        "region": "AWS_DEFAULT_REGION",
        "profile": "AWS_PROFILE",
    },
    "gs": {"path": "GOOGLE_APPLICATION_CREDENTIALS"},
    "as": {
        "account_str": "AZURE_STORAGE_ACCOUNT",
        "account_key": "AZURE_STORAGE_KEY",
        "auth_type": "AZURE_STORAGE_AUTH_TYPE",
        "client_id": "AZURE_STORAGE_CLIENT_ID",
    },
}


class CredentialError(Exception):
    """The credentials cannot be read. The message can follow the word "because"."""


@dataclass(frozen=True)
class Credentials:
    """What obstore needs to sign in to one repository's store.

    `options` has obstore's names. With no keys among them, it uses the machine's identity.
    """

    origin: str  # This says where they came from, for the hint when they are refused.
    options: Mapping[str, str] = field(repr=False)


def find_credentials(url: BucketUrl, environment: Mapping[str, str]) -> Credentials:
    """Read a URL's credentials from the file or the environment. Raises CredentialError."""
    if path := environment.get(CREDENTIAL_FILE):
        given, origin = _file_entry(Path(path), url), f"its entry in the {CREDENTIAL_FILE} file"
    else:
        variables = _VARIABLES[url.scheme]
        given = {name: environment.get(variable, "") for name, variable in variables.items()}
        origin = " and ".join(list(variables.values())[:2])
        if url.scheme == "s3":
            given["region"] = environment.get("AWS_REGION") or given["region"]
    # A Kubernetes secret often ends in a newline, and Azure's CLI prints a key in quotes.
    given = {name: bare for name, value in given.items() if (bare := value.strip().strip('"'))}
    if url.scheme == "gs":
        return _for_google(given, origin)
    credentials = (
        _for_s3(given, origin, environment)
        if url.scheme == "s3"
        else _for_azure(given, origin, url)
    )
    if not all(value.isascii() and value.isprintable() for value in credentials.options.values()):
        raise CredentialError(f"a value in {credentials.origin} is not one line of ASCII")
    return credentials


def _file_entry(path: Path, url: BucketUrl) -> dict[str, str]:
    subject = f"the {CREDENTIAL_FILE} file"
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise CredentialError(f"{subject} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        line = f" (line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise CredentialError(f"{subject} is not JSON{line}") from None
    entries = document.get(url.scheme) if isinstance(document, dict) else None
    names = [n for n in entries if url.typed.startswith(n)] if isinstance(entries, dict) else []
    if not (entries and names):
        raise CredentialError(
            f'{subject} has no entry under "{url.scheme}" that is named "" or a prefix of the URL'
        )
    entry = entries[max(names, key=len)]
    entry = {"path": entry} if url.scheme == "gs" else entry
    if not isinstance(entry, dict) or not all(isinstance(v, str | None) for v in entry.values()):
        shape = "a path" if url.scheme == "gs" else "an object of strings"
        raise CredentialError(f"its entry in {subject} is not {shape}")
    return {name: value for name, value in entry.items() if value}


def _for_s3(given: dict[str, str], origin: str, environment: Mapping[str, str]) -> Credentials:
    name = given.get("profile", "default")
    if ("key_id" in given) != ("secret_key" in given):
        raise CredentialError(f"only one of the key's ID and its secret is set, in {origin}")
    has_keys = "key_id" in given
    profile = {} if has_keys and "region" in given else _aws_profile(name, environment)
    if has_keys:
        keys = [given.get(field) for field in ("key_id", "secret_key", "session_token")]
    elif profile.get("aws_access_key_id") and profile.get("aws_secret_access_key"):
        fields = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
        keys, origin = [profile.get(field) for field in fields], f"the AWS profile `{name}`"
    elif name != "default":
        raise CredentialError(
            f"the AWS profile `{name}` is missing or has no access key; for one that signs in or "
            "assumes a role, set the variables that `aws configure export-credentials` prints"
        )
    else:
        keys, origin = [], f"this machine's role, or set {origin}"
    options = dict(zip(("access_key_id", "secret_access_key", "token"), keys, strict=False))
    options["region"] = given.get("region") or profile.get("region")
    return Credentials(origin, {name: value for name, value in options.items() if value})


def _aws_profile(name: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Read a profile from the files that `aws configure` writes, which obstore does not read."""
    # `Path.expanduser` would raise for a user with no home folder, as in many containers.
    home = environment.get("HOME") or os.path.expanduser("~")  # noqa: PTH111
    profile: dict[str, str] = {}
    for variable, file, section in (
        ("AWS_CONFIG_FILE", "config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name),
    ):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(environment.get(variable) or Path(home, ".aws", file), "utf-8-sig")
        except (configparser.Error, ValueError):
            raise CredentialError(f"the AWS {file} file is not in the INI format") from None
        profile |= parser[section] if parser.has_section(section) else {}
    return profile


def _for_google(given: dict[str, str], origin: str) -> Credentials:
    if "path" not in given:
        return Credentials(f"this machine's service account, or set {origin}", {})
    if not os.access(given["path"], os.R_OK):
        raise CredentialError(f"the key file named by {origin} is missing or cannot be read")
    return Credentials(origin, {"application_credentials": given["path"]})


def _for_azure(given: dict[str, str], origin: str, url: BucketUrl) -> Credentials:
    options = {"account_name": given.get("account_str", url.account)}
    kind = given.get("auth_type", "key")
    if kind in ("managed_identity", "default"):
        options |= {"client_id": given["client_id"]} if "client_id" in given else {}
        return Credentials("this machine's managed identity", options)
    if kind != "key":
        raise CredentialError("Azure's auth type is not `key`, `managed_identity` or `default`")
    # With no key, Triton reads a public container.
    key = given.get("account_key")
    return Credentials(
        origin, options | ({"account_key": key} if key else {"skip_signature": "true"})
    )
