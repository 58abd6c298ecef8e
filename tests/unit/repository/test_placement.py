"""Which instances share a process, and how many cores each gets."""

import pytest
from google.protobuf import text_format

from clearspan.repository.config.schema import empty_config
from clearspan.repository.loading import placement
from clearspan.repository.loading.placement import plan_instances, usable_cores

THREE = "instance_group { kind: KIND_CPU count: 3 }"
ON_GPUS = "instance_group { kind: KIND_GPU count: 2 gpus: [0, 1] }"


def plan(text, engine="onnx", sharing=None, cores=8):
    places = plan_instances(text_format.Parse(text, empty_config()), engine, sharing, cores)
    return [(place.shared_by, place.threads) for place in places]


@pytest.mark.parametrize(
    ("text", "engine", "shares"),
    [
        (THREE, "onnx", True),
        (THREE + "sequence_batching {}", "onnx", False),
        (ON_GPUS, "onnx", False),
        (THREE, "torch", False),
    ],
)
def test_by_default_only_instances_with_nothing_to_lose_share(text, engine, shares):
    assert all(bool(shared_by) == shares for shared_by, _ in plan(text, engine))
    assert all(shared_by for shared_by, _ in plan(text, engine, sharing=True))
    assert not any(shared_by for shared_by, _ in plan(text, engine, sharing=False))


def test_python_models_are_left_alone():
    assert plan(THREE, "python", sharing=True) == [(0, 0)] * 3


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (2, 1), (8, 2), (9, 3)])
def test_cpu_instances_divide_the_cores_whether_they_share_or_not(cores, threads):
    assert plan(THREE, cores=cores) == [(3, threads)] * 3
    assert plan(THREE, "torch", cores=cores) == [(0, threads)] * 3


def test_each_device_has_a_group_and_a_lone_instance_has_none():
    text = ON_GPUS + "instance_group { kind: KIND_CPU count: 1 }"

    assert plan(text, sharing=True) == [(2, 0)] * 4 + [(0, 0)]


def test_a_passive_instance_shares_the_weights_but_takes_no_cores():
    text = "instance_group [{ kind: KIND_CPU count: 2 passive: true }, { kind: KIND_CPU count: 2 }]"

    assert plan(text) == [(2, 4)] * 4


def test_a_containers_quota_bounds_the_cores(monkeypatch):
    monkeypatch.setattr(placement.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(placement.psutil, "cpu_count", lambda logical: 32)
    for quota, cores in ((float("inf"), 32), (2.5, 3)):
        monkeypatch.setattr(placement, "cpu_quota", lambda quota=quota: quota)
        assert usable_cores() == cores
