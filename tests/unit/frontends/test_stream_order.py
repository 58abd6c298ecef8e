"""The order of a gRPC stream's answers."""

import random

import pytest

from clearspan.frontends.kserve_grpc.stream_order import StreamOrder


def joined(*requests):
    order = StreamOrder()
    for request in requests:
        order.join(request)
    return order


def test_an_answer_waits_for_those_before_it():
    order = joined("a", "b")
    assert order.hold("b", "b1")
    assert order.finish("b") == []
    assert order.hold("a", "a1")

    assert order.finish("a") == [("a", "a1"), ("b", "b1")]


def test_a_request_that_never_joined_is_not_held_and_holds_nobody():
    order = joined("a")
    order.hold("a", "a1")

    assert not order.hold("decoupled", "d1")
    assert order.finish("decoupled") == []
    assert order.finish("a") == [("a", "a1")]


def test_joining_again_keeps_the_place_and_the_messages():
    """An error joins its request, which may have joined when it was submitted."""
    order = joined("a", "b")
    order.hold("a", "a1")
    order.join("a")

    assert order.is_oldest("a")
    assert order.finish("a") == [("a", "a1")]
    assert order.is_oldest("b")


@pytest.mark.parametrize("seed", range(50))
def test_any_interleaving_releases_each_message_once_in_order_and_without_delay(seed):
    chance, order = random.Random(seed), StreamOrder()
    posted, running, written = {}, [], []

    while len(posted) < 30 or running:
        if len(posted) < 30 and (not running or chance.random() < 0.3):
            request = f"request {len(posted)}"
            order.join(request)
            posted[request] = []
            running.append(request)
        elif chance.random() < 0.5:
            request = chance.choice(running)
            posted[request].append(message := object())
            assert order.hold(request, message)
        else:
            written += order.finish(running.pop(chance.randrange(len(running))))

        due = list(posted)[: list(posted).index(running[0])] if running else posted
        assert written == [(request, message) for request in due for message in posted[request]]
        assert [request for request in posted if order.is_oldest(request)] == running[:1]
