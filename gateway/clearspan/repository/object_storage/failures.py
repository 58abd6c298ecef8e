"""Words the errors of object storage, and of the cache, as findings.

obstore's own text is never passed on. It holds the whole reply, in which S3 echoes the signed
request with its session token, and the request's URL, which may be signed too.
"""

import errno
import re

from clearspan_engines.findings.catalogue.configs import FILE_INVALID
from clearspan_engines.findings.catalogue.object_storage import (
    MODEL_CACHE_UNUSABLE,
    REPOSITORY_UNAVAILABLE,
)
from clearspan_engines.findings.finding import Fault, Finding

from ...text import printable
from .urls import BucketUrl

CACHE_HINT = "give --model-cache-dir a folder that is writable and has room"
_STATUS = re.compile(r"status code: (\d{3})")
_ERROR_CODE = re.compile(r"<Code>([A-Za-z.]{1,60})</Code>")
_BAD_KEY = re.compile(r'Path "(.*?)"(?:: Encountered| contained)', re.DOTALL)
_REQUEST = re.compile(r"Error performing [A-Z]+ \w+://[^/\s]+(/[^?\s]*)")
# These are the paths at which the three clouds hand out credentials.
_TOKEN_PATHS = re.compile(r"^/(latest/|computeMetadata/|metadata/identity/|token$|v\d/credentials)")
_NETWORK_CAUSES = {
    "ConnectionRefused": "refuses connections",
    "dns error": "has a name that does not resolve",
    "InvalidCertificate": "has a certificate that is not trusted",
    "InvalidContentType": "does not speak TLS",
    "TimedOut": "does not answer in time",
}


class OutageError(Fault):
    """The store cannot be reached or is failing, which may pass with no change on our side."""


def unavailable(url: BucketUrl, path: str, cause: str, hint: str) -> Finding:
    """Make the finding for a path within a repository. `cause` follows the word "because"."""
    place = printable(url.of(path))
    return REPOSITORY_UNAVAILABLE(f"{place} cannot be read, because {cause}", hint, where=place)


def request_failed(url: BucketUrl, path: str, text: str, credentials_origin: str) -> Fault:
    """Explain the text of an obstore exception."""
    summary = text.partition("\n\nDebug source:")[0]
    status = int(found[1]) if (found := _STATUS.search(summary)) else 0
    code = found[1] if (found := _ERROR_CODE.search(summary)) else ""
    reply = f"{status} {code}".strip()
    server = f"the server at {url.endpoint}" if url.endpoint else "the storage service"

    def finding(cause: str, hint: str) -> Finding:
        return unavailable(url, path, cause, hint)

    if not status and (bad_key := _BAD_KEY.search(summary)):
        return unusable_key(url, bad_key[1], "has `.`, `..`, `//` or a control character in it")
    request = _REQUEST.search(summary)
    is_for_token = (
        request and not request[1].startswith(f"/{url.bucket}") and _TOKEN_PATHS.match(request[1])
    )
    if is_for_token or "token request" in summary:
        return Fault(finding("no credentials could be obtained", f"check {credentials_origin}"))
    if "incorrectly configured region" in summary or code == "AuthorizationHeaderMalformed":
        hint = "set AWS_DEFAULT_REGION, or `region` in the credential file, to the bucket's"
        return Fault(finding("the bucket is in another region", hint))
    if code == "RequestTimeTooSkewed":
        return Fault(finding(f"{server} has a different time", "set this machine's clock"))
    if code == "InvalidObjectState":
        return Fault(finding("it is archived", "restore it, or copy it to another storage class"))
    if status in (401, 403) or "Token" in code:
        hint = f"check {credentials_origin}; they must allow listing and reading"
        return Fault(finding(f"access was refused ({reply})", hint))
    if status == 404:
        kind = "container" if url.scheme == "as" else "bucket"
        return Fault(finding(f"{server} has no {kind} `{url.bucket}`", "check the URL"))
    hint = "check the server and the network"
    if url.endpoint:
        hint += "; s3://HOST:PORT uses HTTP, and s3://https://HOST:PORT uses HTTPS"
    if status >= 500 or status in (408, 429):
        return OutageError(finding(f"{server} is failing ({reply})", "try again later"))
    if status:
        return Fault(finding(f"{server} refused the request ({reply})", hint))
    if "invalid list response" in summary:
        return Fault(finding(f"{server} did not answer with a listing", "check the URL's port"))
    sign = next((sign for sign in _NETWORK_CAUSES if sign in text), "")
    if sign == "InvalidCertificate":
        hint = "check its name and dates, or set SSL_CERT_FILE to its authority's certificate"
    return OutageError(finding(f"{server} {_NETWORK_CAUSES.get(sign, 'cannot be reached')}", hint))


def unusable_key(url: BucketUrl, key: str, problem: str) -> Fault:
    message = f"the key `{printable(key)}` in {url} cannot be a file, because it {problem}"
    return Fault(FILE_INVALID(message, "rename or delete that object", where=str(url)))


def cache_failed(url: BucketUrl, path: str, error: OSError) -> Fault:
    """Explain a failure to write to the cache. Clients see this, so it names no local path."""
    place = printable(url.of(path))
    is_too_long = error.errno == errno.ENAMETOOLONG
    return Fault(
        MODEL_CACHE_UNUSABLE(
            f"{place} cannot be stored in the model cache ({error.strerror})",
            "give the object a shorter name" if is_too_long else CACHE_HINT,
            where=place,
        )
    )
