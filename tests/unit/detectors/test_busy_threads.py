"""When the workers' threads are too many for the cores, and how they are measured."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from clearspan.detectors import procfs
from clearspan.detectors.busy_threads import CpuLimit, ModelThreads, find_oversubscription
from clearspan.detectors.cpu_quota import cpu_quota
from clearspan.server import thread_watch


def judge(*runnable, engine="python", used=None, cpus=8, quota=math.inf):
    """Judge one model for each list of its workers' runnable threads."""
    models = [ModelThreads(f"m{n}", "1", engine, each) for n, each in enumerate(runnable)]
    limit = CpuLimit(cpus, quota)
    return list(find_oversubscription(models, used or limit.capacity, limit))


@pytest.mark.parametrize(
    ("engine", "advice"),
    [
        ("python", "OMP_NUM_THREADS=2"),
        ("onnx", 'key: "intra_op_thread_count" value { string_value: "2" }'),
        ("torch", 'key: "INTRA_OP_THREAD_COUNT" value { string_value: "2" }'),
    ],
)
def test_instances_with_pools_as_wide_as_the_machine_get_their_backends_setting(engine, advice):
    (finding,) = judge([8] * 4, engine=engine)

    assert "32 threads busy in 4 instances, but the server has only 8 cores" in finding.message
    assert advice in finding.hint


def test_models_that_fit_alone_are_blamed_together_but_one_with_no_pool_is_not():
    findings = judge([8], [8], [1])

    assert [finding.context["model"] for finding in findings] == ["m0", "m1"]
    assert "17 together with `m1`, `m2`" in findings[0].message


def test_a_quota_counts_although_the_machine_has_more_cpus():
    (finding,) = judge([64], cpus=64, quota=2.5)

    assert "quota of 2.5 cores" in finding.message
    assert "OMP_NUM_THREADS=3" in finding.hint


def test_far_too_many_instances_of_one_thread_lead_to_the_instance_count():
    (finding,) = judge([1] * 6, cpus=2)

    assert finding.context["setting"] == "instance_group.count"


@pytest.mark.parametrize(
    ("runnable", "options"),
    [
        pytest.param([8.5], {}, id="one full pool"),
        pytest.param([2] * 4, {}, id="pools that were sized"),
        pytest.param([8, 0, 0, 0], {}, id="idle pools"),
        pytest.param([8] * 4, {"used": 3}, id="other programs have the CPU"),
        pytest.param([1.1] * 4, {"cpus": 2}, id="two instances a core"),
        pytest.param([1.5], {"quota": 0.25}, id="one thread on part of a core"),
        pytest.param([0], {"cpus": 0, "used": 1}, id="the workers have gone"),
    ],
)
def test_a_busy_server_that_has_room_for_its_threads_is_not_reported(runnable, options):
    assert judge(runnable, **options) == []


V1 = "cpu,cpuacct/cpu.cfs_{}_us"


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/1", {V1.format("quota"): "50", V1.format("period"): "100"}, 0.5),
        ("3:cpu,cpuacct:/", {V1.format("quota"): "-1", V1.format("period"): "100"}, math.inf),
        ("garbled", {}, math.inf),
    ],
)
def test_the_quota_is_the_lowest_of_the_cgroup_and_its_ancestors(tmp_path, cgroup, files, cores):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert cpu_quota(tmp_path) == cores


@pytest.fixture
def machine(gateway, monkeypatch):
    """Two cores under a running watch. A test says what the worker of model `m` does on them."""
    machine = SimpleNamespace(used_cores=2, threads=8, surveys=0, samples=0)

    def session_members(leaders):
        machine.surveys += 1
        return {leader: [leader] for leader in leaders}

    def sample_threads(pids):
        machine.samples += 1
        return procfs.ThreadSample(machine.threads, frozenset())

    monkeypatch.setattr(procfs, "session_members", session_members)
    monkeypatch.setattr(procfs, "sample_threads", sample_threads)
    monkeypatch.setattr(procfs, "allowed_cpus", lambda _: frozenset((0, 1)))
    monkeypatch.setattr(procfs, "cpu_secs", lambda _: machine.used_cores * gateway.loop.time())
    monkeypatch.setattr(thread_watch, "cpu_quota", lambda: math.inf)
    gateway.load("m")
    watch = thread_watch.ThreadWatch(gateway.registry.models, gateway.recorder)
    task = asyncio.ensure_future(watch.run())
    yield machine
    task.cancel()
    gateway.loop.run_ready()


def test_an_idle_server_reads_nothing(gateway, machine):
    gateway.loop.advance(100)

    assert (machine.surveys, machine.samples) == (0, 0)


def test_threads_are_not_sampled_while_the_workers_use_little_cpu(gateway, machine):
    machine.used_cores = 0.9
    gateway.send("m", 1)
    gateway.processes["m"][0].begin()

    gateway.loop.advance(100)

    assert machine.surveys and not machine.samples


def test_a_standing_fault_is_reported_soon_and_then_at_most_once_a_minute(gateway, machine):
    caller = gateway.send("m", 1)
    gateway.processes["m"][0].begin()

    gateway.loop.advance(4.1)
    assert gateway.codes() == ["cpu_oversubscribed"]
    gateway.loop.advance(115)
    assert gateway.codes() == ["cpu_oversubscribed"] * 2
    assert not caller.record.findings


def test_vllm_is_not_blamed_for_its_own_threads():
    assert judge([16], engine="python") and not judge([16], engine="vllm")
