"""The keepalive flags, with the time passed in."""

import pytest

from clearspan.frontends.kserve_grpc.listener import keepalive_policy
from clearspan.settings import Settings
from clearspan.transport.http2.keepalive import Keepalive

DAY = 86_400


def keepalive(**flags):
    settings = Settings(**{f"grpc_{name}": value for name, value in flags.items()})
    return Keepalive(keepalive_policy(settings), 0)


def test_with_no_flags_a_call_is_pinged_after_two_hours_and_an_idle_connection_never():
    assert keepalive().next_action(100 * DAY, 0, 0, False) is None
    assert keepalive().next_action(7199, 0, 0, True) is None
    assert keepalive().next_action(7200, 0, 0, True) == "ping"


def test_an_idle_connection_is_pinged_if_that_is_permitted():
    policy = keepalive(keepalive_time=5000, keepalive_permit_without_calls=True)
    assert [policy.next_action(now, 0, 0, False) for now in (4, 5, 6)] == [None, "ping", None]


def test_any_word_from_the_client_answers_a_ping():
    policy = keepalive(keepalive_time=5000, keepalive_timeout=2000)
    assert policy.next_action(5, 0, 0, True) == "ping"
    assert policy.next_action(8, 6, 0, True) is None
    assert policy.next_action(11, 6, 0, True) == "ping"
    assert [policy.next_action(now, 6, 0, True) for now in (13, 14)] == [None, "unanswered"]


@pytest.mark.parametrize(("most", "pings"), [(None, 2), (3, 3), (0, 10)])
def test_pings_stop_until_the_server_has_sent_data(most, pings):
    policy = keepalive(keepalive_time=1000, http2_max_pings_without_data=most)
    actions = [policy.next_action(now, now - 1, 0, True) for now in range(1, 11)]
    assert actions.count("ping") == pings
    assert policy.next_action(11, 10, 1, True) == "ping"


def test_a_connection_retires_once_within_a_tenth_of_its_age():
    policy = keepalive(max_connection_age=100_000)
    actions = [policy.next_action(now, now, 0, False) for now in (89, 111, DAY)]
    assert actions == [None, "retire", None]


def test_the_grace_counts_from_the_goodbye():
    policy = keepalive(max_connection_age=1000, max_connection_age_grace=5000)
    actions = [policy.next_action(now, now, 0, True) for now in (3, 7, 8)]
    assert actions == ["retire", None, "grace_over"]


def test_an_age_or_a_grace_of_zero_is_no_limit():
    assert keepalive(max_connection_age=0).next_action(DAY, DAY, 0, True) is None
    policy = keepalive(max_connection_age=1000, max_connection_age_grace=0)
    assert [policy.next_action(now, now, 0, True) for now in (2, DAY)] == ["retire", None]


def pings_taken(policy, secs_apart, *, has_calls=True, is_answering=False):
    for count in range(20):
        if not policy.allows_ping(count * secs_apart, count * is_answering, has_calls):
            return count
    return "all"


def test_a_client_may_ping_at_will_unless_a_flag_limits_it():
    assert pings_taken(keepalive(), 0) == "all"
    assert pings_taken(keepalive(http2_max_ping_strikes=0), 0) == "all"
    assert pings_taken(keepalive(http2_max_ping_strikes=5), 299) == 6


def test_pings_that_come_too_soon_are_strikes_unless_data_was_sent_between():
    flags = {"http2_min_recv_ping_interval_without_data": 10_000}
    assert pings_taken(keepalive(**flags), 10) == "all"
    assert pings_taken(keepalive(**flags), 9) == 3
    assert pings_taken(keepalive(**flags), 9, is_answering=True) == "all"
    assert pings_taken(keepalive(**flags), 10, has_calls=False) == 3
    permitted = keepalive(**flags, keepalive_permit_without_calls=True)
    assert pings_taken(permitted, 10, has_calls=False) == "all"
