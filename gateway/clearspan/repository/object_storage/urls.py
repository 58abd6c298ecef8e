"""Reads Triton's URLs of repositories in object storage."""

import re
from dataclasses import dataclass, field

_FORMS = {
    "s3": "s3://BUCKET/PATH, s3://HOST:PORT/BUCKET/PATH or s3://https://HOST:PORT/BUCKET/PATH",
    "gs": "gs://BUCKET/PATH",
    "as": "as://ACCOUNT/CONTAINER/PATH",
}
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?", re.ASCII | re.IGNORECASE)
_NAME = re.compile(r"[\w$][\w.-]{0,221}", re.ASCII)


@dataclass(frozen=True)
class BucketUrl:
    """Where a repository is. Two spellings of one place are equal."""

    scheme: str
    bucket: str  # In Azure, this is the container.
    prefix: str = ""  # This has no slash at either end.
    endpoint: str = ""  # This is the URL of an S3 server other than Amazon's.
    account: str = ""  # Only Azure has accounts.
    # The names in a credential file are matched against the URL as it was typed.
    typed: str = field(default="", compare=False)

    def __str__(self) -> str:
        return self.of("")

    def key(self, path: str) -> str:
        """Return the key of a path within the repository."""
        return "/".join(filter(None, (self.prefix, path)))

    def of(self, path: str) -> str:
        """Return the URL of a path within the repository, without the server's address.

        Clients see these in errors, and it is the form that `aws s3 cp` takes.
        """
        parts = (self.account, self.bucket, self.key(path))
        return f"{self.scheme}://{'/'.join(filter(None, parts))}"


def parse_url(text: str) -> BucketUrl:
    """Parse a repository's URL.

    Raises ValueError, whose message never quotes the URL, since it may hold a secret.
    """
    scheme, _, rest = text.partition("://")
    if scheme not in _FORMS:
        raise ValueError(
            "a repository is a folder, or a URL that begins with s3://, gs:// or as://"
        )
    malformed = ValueError(f"write the URL as {_FORMS[scheme]}")
    if scheme == "as":
        rest = rest.partition("?")[0]  # Triton ignores a query too.
    protocol = re.match(r"https?://", rest) if scheme == "s3" else None
    parts = [part for part in rest[protocol.end() if protocol else 0 :].split("/") if part]
    if parts and "@" in parts[0]:
        raise ValueError("credentials go in the environment or a credential file, not in the URL")
    endpoint = account = ""
    if scheme == "s3" and parts and (protocol or ":" in parts[0]):
        host = _HOST.fullmatch(parts.pop(0))
        if host is None or not 0 < int(host[1] or 1) < 1 << 16:
            raise malformed
        endpoint = f"{protocol[0] if protocol else 'http://'}{host[0]}"
    elif scheme == "as" and parts:
        account = parts.pop(0).removesuffix(".blob.core.windows.net")
        if not _NAME.fullmatch(account):
            raise malformed
    if not parts or not _NAME.fullmatch(parts[0]):
        raise malformed
    if any(part in (".", "..") or not part.isprintable() for part in parts):
        raise ValueError("the URL's path may not have `.`, `..` or control characters in it")
    return BucketUrl(scheme, parts[0], "/".join(parts[1:]), endpoint, account, text)
