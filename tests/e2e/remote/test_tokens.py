"""Tokens count once, through batches, a gateway and a real Redis. A Python model is the engine."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from tritonclient.grpc import service_pb2

from harness import DECOUPLED, NUMBERS, TIMEOUT, Server, python_model, wait_until
from harness.redis_process import RedisProcess
from harness.remotes import remote

ANSWER_TOKENS = 5
# This reports to the gateway as the vLLM engine does. Its input is the length of its prompt.
LLM = f"""
from time import monotonic_ns

from clearspan_engines.protocol.tokens import TokenUsage
from clearspan_engines.python.pb_utils import _state

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender, prompt = request.get_response_sender(), request.inputs()[0].as_numpy()
        sender.mark_queued()
        sender.mark_started()
        usage = TokenUsage(int(prompt[0]), scheduled_ns=monotonic_ns(), slots=1)
        usage.first_token_ns = monotonic_ns()
        for usage.output_tokens in range(1, {ANSWER_TOKENS} + 1):
            usage.last_token_ns = monotonic_ns()
            _state.worker.responder.count_tokens(sender.held_call(), usage)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", prompt)]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# This answers its batch's first request at once, and makes one call for the other two.
AGENT = """
class TritonPythonModel:
    def execute(self, requests):
        first, *others = [request.get_response_sender() for request in requests]
        first.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        prompt = pb_utils.Tensor("IN", np.int32([70]))
        call = pb_utils.InferenceRequest(
            model_name="llm", inputs=[prompt], requested_output_names=["OUT"]
        )
        list(call.exec(decoupled=True))
        for sender in others:
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
BATCHES_OF_THREE = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
MODELS = [
    python_model("llm", NUMBERS + DECOUPLED, LLM),
    python_model("agent", NUMBERS + DECOUPLED + BATCHES_OF_THREE, AGENT),
]


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as stack:
        flags = ["--redis-url", stack.enter_context(RedisProcess(tmp_path)).url]
        node = stack.enter_context(Server(tmp_path / "node", MODELS, flags))
        remotes = [remote("llm", [node])]
        yield node, stack.enter_context(Server(tmp_path / "gateway", remotes, flags))


def generate(server, model, tokens):
    response = server.http.post(f"/v2/models/{model}/generate_stream", json={"IN": [tokens]})
    assert response.status_code == 200 and "error" not in response.text, response.text
    return response


def tokens_once_counted(server, model, requests):
    def groups():
        found = server.debug("stats", model=model, by="model")["groups"]
        return found if found and found[0]["count"] == requests else None

    (group,) = wait_until(groups, "every request is in the history")
    return group["tokens"]["input"], group["tokens"]["output"]


def test_both_servers_count_each_token_once_and_the_client_sees_no_count(fleet):
    node, gateway = fleet
    relayed = [generate(gateway, "llm", tokens) for tokens in (100, 20)]
    generate(node, "llm", 3)

    assert not any("clearspan" in response.text for response in relayed)
    for server in fleet:
        assert tokens_once_counted(server, "llm", 3) == (123, 3 * ANSWER_TOKENS)


def test_a_call_that_some_of_a_batch_made_counts_once(server):
    with ThreadPoolExecutor(3) as clients:
        list(clients.map(lambda _: generate(server, "agent", 1), range(3)))

    assert tokens_once_counted(server, "agent", 3) == (70, ANSWER_TOKENS)


@pytest.mark.parametrize("asks", [False, True])
def test_a_response_has_the_count_only_for_a_gateway_that_asks(server, asks):
    request = service_pb2.ModelInferRequest(model_name="llm")
    request.inputs.add(name="IN", datatype="INT32", shape=[1]).contents.int_contents.append(9)
    metadata = [("clearspan-caller", "edge:8000"), *[("clearspan-tokens", "true")] * asks]

    first, *_ = server.stub.ModelStreamInfer(iter([request]), TIMEOUT, metadata)

    assert not first.error_message
    assert ("clearspan-tokens" in first.infer_response.parameters) == asks
