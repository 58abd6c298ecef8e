"""Two gateways, two engine nodes and a real Redis."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from harness import (
    TIMEOUT,
    Server,
    ensemble,
    ints,
    json_tensor,
    python_model,
    scale,
    step,
    wait_until,
)
from harness.redis_process import RedisProcess
from harness.remotes import EACH, NUMBERS, model_spans, remote

CLIENTS = 8
DIVIDE = python_model(
    "divide",
    NUMBERS + "instance_group { count: 2 }",
    """
    import time

    class TritonPythonModel:
        def execute(self, requests):
            time.sleep(0.002)
            share = 720_720 // int(requests[0].inputs()[0].as_numpy()[0])
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array([share], "i4"))])]
    """,
)


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisProcess(tmp_path))

        def start(name, models):
            flags = ["--redis-url", redis.url]
            return stack.enter_context(Server(tmp_path / name, models, flags))

        nodes = [start(f"node{number}", [DIVIDE, EACH]) for number in range(2)]
        models = [scale("double", 2), remote("divide", nodes), remote("each", nodes)] + [
            ensemble(
                f"after_{first}",
                NUMBERS,
                step(first, {"IN": "IN"}, {"OUT": "between"}),
                step("divide", {"IN": "between"}, {"OUT": "OUT"}),
            )
            for first in ("double", "each")
        ]
        gateways = [start(f"gateway{number}", models) for number in range(2)]
        for gateway in gateways:
            wait_until(lambda g=gateway: g.metric("clearspan_endpoints_up") == 4, "all are up")
        yield SimpleNamespace(redis=redis, nodes=nodes, gateways=gateways)


def test_a_request_through_one_gateway_is_explained_through_the_other(fleet):
    first, second = fleet.gateways
    response = first.http.post("/v2/models/after_each/generate_stream", json={"IN": [0]})
    id, headers = response.headers["x-span-id"], {"authorization": f"Bearer {second.token}"}

    def whole_trace():
        found = second.http.get(f"/debug/traces/{id}", headers=headers)
        return found.is_success and len(model_spans(found.json())) == 5 and found.json()

    trace = wait_until(whole_trace, "every process has stored its part")

    names = Counter(span["name"] for span in model_spans(trace))
    known = {span["span_id"] for span in trace["spans"]}
    assert names == {"after_each": 1, "each": 2, "divide": 2}
    assert [span["span_id"] for span in trace["spans"] if span["parent_id"] not in known] == [id]
    why = second.cli("why", id).stdout
    assert "ZeroDivisionError" in why and "share = 720_720 //" in why, why


@contextmanager
def load_on(gateways):
    """Gives a list of the replies so far, each with the value that it should hold."""
    replies, done = [], threading.Event()

    def ask(number):
        url = f"http://{gateways[number % 2].address['http']}/v2/models/after_double/infer"
        body = {"inputs": [json_tensor("IN", ints([number + 1]))]}
        with httpx.Client(timeout=TIMEOUT, trust_env=False) as client:
            while not done.is_set() and len(replies) < 100_000:
                replies.append((client.post(url, json=body), 360_360 // (number + 1)))

    with ThreadPoolExecutor(CLIENTS) as pool:
        askers = [pool.submit(ask, number) for number in range(CLIENTS)]
        try:
            yield replies
        finally:
            done.set()
    for asker in askers:
        asker.result()


def wait_for_more(replies):
    count = len(replies) + 200
    wait_until(lambda: len(replies) > count, "more requests have been answered")


def failures(replies):
    for reply, expected in replies:
        assert not reply.is_success or reply.json()["outputs"][0]["data"] == [expected]
    return [reply.json() for reply, _ in replies if not reply.is_success]


def test_under_load_a_killed_node_fails_only_what_it_had_and_a_killed_redis_nothing(fleet):
    doomed = fleet.nodes[0]

    with load_on(fleet.gateways) as replies:
        wait_for_more(replies)
        fleet.redis.kill()
        wait_for_more(replies)
        assert failures(replies.copy()) == []
        assert doomed.statistics("divide")["execution_count"] > 0

        doomed.process.kill()
        wait_for_more(replies)

    lost = failures(replies)
    assert len(lost) <= CLIENTS  # each client has one request under way
    for error in lost:
        assert (error["code"], error["context"]["endpoint"]) == (
            "remote_lost",
            doomed.address["grpc"],
        )
