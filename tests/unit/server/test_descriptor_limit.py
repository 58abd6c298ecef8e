"""The server raises a low `ulimit -n`, and never lowers a high one."""

import resource

import pytest

from clearspan.server.lifecycle import _raise_descriptor_limit


@pytest.mark.parametrize(
    ("soft", "hard", "result"),
    [(1024, 4096, 4096), (1024, 1 << 20, 1 << 16), (500_000, 1 << 20, 500_000)],
)
def test_the_limit(monkeypatch, soft, hard, result):
    limits = [(soft, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))

    _raise_descriptor_limit()

    assert limits[-1] == (result, hard)
