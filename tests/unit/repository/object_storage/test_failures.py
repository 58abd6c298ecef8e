"""obstore's errors become findings that say the cause, and quote nothing of the reply."""

import pytest

from clearspan.privacy.plain_errors import plain_finding
from clearspan.repository.object_storage.failures import OutageError, request_failed
from clearspan.repository.object_storage.urls import parse_url

URL = parse_url("s3://store:9000/bucket/models")
LEAD = "Generic S3 error: Error performing GET http://store:9000/bucket?sig=SECRET in 2ms - "
DEBUG = "\n\nDebug source:\n"


def reply(status, code):
    body = f"<Error><Code>{code}</Code><CanonicalRequest>token:SECRET</CanonicalRequest></Error>"
    return f"{LEAD}Server returned non-2xx status code: {status}: {body}{DEBUG}SECRET"


@pytest.mark.parametrize(
    ("text", "cause", "is_outage"),
    [
        (reply(403, "SignatureDoesNotMatch"), "refused (403 SignatureDoesNotMatch)", False),
        (reply(400, "ExpiredToken"), "access was refused (400 ExpiredToken)", False),
        (reply(404, "NoSuchBucket"), "has no bucket `bucket`", False),
        (reply(400, "AuthorizationHeaderMalformed"), "another region", False),
        (reply(503, "SlowDown"), "is failing (503 SlowDown)", True),
        (f"{LEAD}HTTP error{DEBUG}kind: ConnectionRefused", "refuses connections", True),
        (f"{LEAD}HTTP error{DEBUG}source: TimedOut", "does not answer in time", True),
        ("Error performing PUT http://127.0.0.1:9/latest/api/token in 1s", "no credentials", False),
        ('Path "models/m//a" contained empty path segment', "key `models/m//a`", False),
        ("something new, with a SECRET", "cannot be reached", True),
    ],
)
def test_an_error_is_explained(text, cause, is_outage):
    fault = request_failed(URL, "m", text, "the keys")

    assert cause in fault.finding.message
    assert "s3://bucket/models" in fault.finding.message
    assert isinstance(fault, OutageError) == is_outage
    assert "SECRET" not in repr(fault.finding)
    plain = repr(plain_finding(fault.finding))
    assert "store:9000" not in plain
    assert "s3://bucket" not in plain
