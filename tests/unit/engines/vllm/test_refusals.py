"""The words with which a request is refused."""

from clearspan_engines.vllm.explain import failed_request
from harness.fake_worker import FakeWorker


def test_a_chat_that_transformers_quotes_stays_out_of_the_finding():
    error = ValueError("The template deleted it.Final message to continue: hunter2\nRendered chat:")
    finding = failed_request(FakeWorker().reporter, error)

    assert finding.code == "prompt_refused"
    assert finding.message.endswith("The template deleted it.")
