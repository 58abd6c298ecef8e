"""An error of pydantic's may be about the request, or about an event that vLLM built itself."""

import pytest

from clearspan_engines.vllm.explain import failed_request
from harness.fake_worker import FakeWorker


class ValidationError(ValueError):
    """Stands in for pydantic's, whose title names the type that refused a value."""

    def __init__(self, title):
        self.title = title

    def errors(self):
        return [{"msg": "Field required"}]


@pytest.mark.parametrize(
    ("title", "code"),
    [
        ("union[ResponseCreatedEvent,ResponseInProgressEvent]", "execute_raised"),
        ("ChatCompletionContentPartImageParam", "prompt_refused"),
    ],
)
def test_a_failed_stream_of_responses_is_not_blamed_on_the_request(title, code):
    assert failed_request(FakeWorker().reporter, ValidationError(title)).code == code
