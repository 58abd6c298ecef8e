"""Decides, from measurements of the workers, whether more threads are busy than there are cores.

A thread is runnable while it runs or waits for a CPU, so idle and sleeping threads never count.
Other programs also make threads wait, so the workers must themselves be using most of the CPU.
`server/thread_watch.py` takes the measurements.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clearspan_engines.findings.catalogue.waste import CPU_OVERSUBSCRIBED
from clearspan_engines.findings.finding import Finding, name_list

from ..wording import counted

_MIN_CPU_SHARE = 0.5
_MIN_THREADS_PER_CORE = 1.5
# Instances with one thread each lose little by taking turns, and may overlap work with waiting.
_MAX_SINGLE_THREADS_PER_CORE = 2
# A worker that averages fewer runnable threads than this is mostly idle.
BUSY_THREADS = 0.5
# A worker that averages this many runnable threads has a thread pool at work.
_MIN_POOL_THREADS = 1.4

_POOL_SETTINGS = {"onnx": "intra_op_thread_count", "torch": "INTRA_OP_THREAD_COUNT"}


@dataclass(frozen=True)
class CpuLimit:
    """The number of CPUs in the workers' affinity, and their cgroup's quota in cores."""

    cpus: int
    quota: float = math.inf

    @property
    def capacity(self) -> float:
        return min(self.cpus, self.quota)

    def is_mostly_used(self, used_cores: float) -> bool:
        return used_cores > _MIN_CPU_SHARE * self.capacity > 0


@dataclass(frozen=True)
class ModelThreads:
    """One version of a model. `runnable` has the mean count of runnable threads in each worker."""

    model: str
    version: str
    engine: str
    runnable: Sequence[float]

    @property
    def has_pool(self) -> bool:
        return max(self.runnable, default=0) >= _MIN_POOL_THREADS


def find_oversubscription(
    models: Sequence[ModelThreads], used_cores: float, limit: CpuLimit
) -> Iterator[Finding]:
    """Yield a warning for each model that is to blame. `used_cores` is all the workers' CPU use."""
    if not limit.is_mostly_used(used_cores):
        return
    cores = math.ceil(limit.capacity)
    workers = [threads for model in models for threads in model.runnable]
    blamed = [model for model in models if model.has_pool]
    if blamed:
        is_too_many = sum(workers) >= max(_MIN_THREADS_PER_CORE * cores, cores + 1)
    else:
        # A worker's helper threads wake now and then, which must not tip the balance.
        is_too_many = sum(min(1, each) for each in workers) > _MAX_SINGLE_THREADS_PER_CORE * cores
        blamed = [model for model in models if _busy_workers(model) > cores]
    if is_too_many:
        # vLLM keeps several threads busy even with pools of one, so no remedy here fits it.
        for model in blamed:
            if model.engine != "vllm":
                yield _finding(model, models, cores, limit)


def _busy_workers(model: ModelThreads) -> int:
    return sum(threads >= BUSY_THREADS for threads in model.runnable)


def _finding(
    model: ModelThreads, models: Sequence[ModelThreads], cores: int, limit: CpuLimit
) -> Finding:
    own, total = sum(model.runnable), sum(sum(each.runnable) for each in models)
    others = [each for each in models if each is not model and _busy_workers(each)]
    beside = ""
    if others:
        names = name_list(sorted({each.model for each in others}), 4)
        beside = f", and {total:.0f} together with {names}"
    available = counted(cores, "core")
    if limit.quota < limit.cpus:
        available = f"a cgroup CPU quota of {limit.quota:g} cores"
    instances = len(model.runnable)
    threads = max(1, cores // max(1, instances + sum(map(_busy_workers, others))))
    setting, hint = _remedy(model, threads, cores)
    return CPU_OVERSUBSCRIBED(
        f"model `{model.model}` keeps {own:.0f} threads busy in {counted(instances, 'instance')}"
        f"{beside}, but the server has only {available}, so the threads wait for each other",
        hint,
        model=model.model,
        version=model.version,
        setting=setting,
        busy_threads=round(own, 1),
        all_busy_threads=round(total, 1),
        instances=instances,
        cores=limit.capacity,
    )


def _remedy(model: ModelThreads, threads: int, cores: int) -> tuple[str, str]:
    """Return the setting that ends the fault, and the hint that explains it."""
    fewer_instances = f"lower the `count` of `instance_group` to {cores} or less"
    if not model.has_pool:
        return "instance_group.count", f"{fewer_instances}, or give the server more cores"
    if setting := _POOL_SETTINGS.get(model.engine, ""):
        parameter = f'parameters {{ key: "{setting}" value {{ string_value: "{threads}" }} }}'
        hint = f"add `{parameter}` to its config.pbtxt"
    else:
        # A worker imports numpy before the model, so it is too late to set these in model.py.
        setting = "OMP_NUM_THREADS"
        hint = (
            f"start the server with OMP_NUM_THREADS={threads}, OPENBLAS_NUM_THREADS={threads} and "
            f"MKL_NUM_THREADS={threads}"
        )
        if model.engine == "python":
            hint += (
                f"; or size the model's own pools in `initialize`, as with `torch.set_num_threads("
                f"{threads})`, `threadpoolctl` or ONNX Runtime's `intra_op_num_threads`"
            )
    return setting, f"{hint}; also {fewer_instances}" if len(model.runnable) > cores else hint
