"""Runs the checks in order, and gathers them into the report's document."""

import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from clearspan_engines.findings.finding import clip

from ..repository.gpus import Gpus, find_gpus
from ..tracing.schema import SCHEMA, Document
from . import tiny_models
from .devices import check_build, check_driver
from .host import check_interpreter, check_limits, installed_version
from .libraries import BrokenLibraryError, Library, prepare_library
from .ports import check_ports
from .results import CheckResult
from .scrubbing import scrub
from .trials import run_trial

# This maps each engine's name, which is also that of its pip extra, to the library that it imports.
# The Python engine needs no library.
_MODULES = {"onnx": "onnxruntime", "torch": "torch", "vllm": "vllm"}
_MAX_TEXT_CHARS = 1000


@dataclass(frozen=True)
class DoctorOptions:
    """What to check. `llm_env` is the folder of an environment with vLLM, if ours is not it."""

    address: str
    ports: Mapping[str, int]
    engines: Collection[str]
    limit_secs: float
    llm_env: Path | None = None


def examine(options: DoctorOptions, progress: Callable[[str], None]) -> Document:
    """Run every check. `progress` is told of each one that may take a while."""
    progress("asking the CUDA driver")
    gpus = find_gpus()
    has_vllm = bool(options.llm_env or find_spec("vllm"))
    sections = {
        "interpreter": check_interpreter(),
        "limits": check_limits(has_vllm),
        "ports": check_ports(options.address, options.ports),
        "devices": check_driver(gpus),
        "engines": _check_engines(options, gpus, progress),
    }
    checks = [_document(section, each) for section, results in sections.items() for each in results]
    return {
        "schema": SCHEMA,
        "version": installed_version("clearspan"),
        "ok": all(check["status"] != "failed" for check in checks),
        "checks": checks,
    }


def _check_engines(
    options: DoctorOptions, gpus: Gpus, progress: Callable[[str], None]
) -> Iterator[CheckResult]:
    for engine in options.engines:
        try:
            with tempfile.TemporaryDirectory(
                prefix="clearspan-doctor-", ignore_cleanup_errors=True
            ) as folder:
                yield from _EngineCheck(options, gpus, Path(folder), progress).run(engine)
        except OSError as error:
            hint = "check that TMPDIR has room, and the limits on open files and processes"
            yield CheckResult(engine, "failed", f"it could not be tried: {error}", hint)


@dataclass(frozen=True)
class _EngineCheck:
    """Checks one engine's library, and then tries its models on each device that it can use."""

    options: DoctorOptions
    gpus: Gpus
    folder: Path
    progress: Callable[[str], None]

    def run(self, engine: str) -> Iterator[CheckResult]:
        if engine == "python":
            yield from self._try(tiny_models.python_models(), [None, *range(self.gpus.visible)])
            return
        module, environment = _MODULES[engine], self.options.llm_env if engine == "vllm" else None
        python = str(environment / "bin/python") if environment else sys.executable
        self.progress(f"importing {module}")
        try:
            library = prepare_library(python, module, self.folder, self.options.limit_secs)
        except BrokenLibraryError as error:
            hint = f"see whether `{python} -c 'import {module}'` works; if not, install it again"
            yield CheckResult(module, "failed", str(error), hint, error.log)
            return
        if not library.version:
            yield _not_installed(engine, environment)
            return
        yield (build := check_build(library, self.gpus))
        yield from self._try_library(engine, library, suits_driver=build.status == "ok")

    def _try_library(
        self, engine: str, library: Library, suits_driver: bool
    ) -> Iterator[CheckResult]:
        gpus = range(self.gpus.visible if suits_driver else 0)
        if engine == "onnx":
            yield from _check_for_two_onnx_builds()
            yield from self._try(tiny_models.onnx_models(), [None, *gpus])
        elif engine == "torch":
            yield from self._try(tiny_models.torch_models(self.folder), [None, *gpus])
        else:  # A build of vLLM runs on only one kind of device.
            models = tiny_models.vllm_models(self.folder, self.options.llm_env, bool(library.cuda))
            yield from self._try(models, gpus if library.cuda else [None])
            if library.cuda and not self.gpus.visible:
                yield CheckResult("vLLM", "skipped", "no model was run: this build needs a GPU")
        if self.gpus.visible and not suits_driver:
            message = "no model was run there: this build cannot use them"
            yield CheckResult(f"{library.module} on GPUs", "skipped", message)

    def _try(
        self, models: Iterable[tiny_models.TinyModel], devices: Collection[int | None]
    ) -> Iterator[CheckResult]:
        for model in models:
            for gpu in devices:
                self.progress(f"trying {model.name} on {'CPU' if gpu is None else f'GPU {gpu}'}")
                yield run_trial(model, gpu, self.folder, self.options.limit_secs)


def _not_installed(engine: str, environment: Path | None) -> CheckResult:
    if environment:
        hint = "give --llm-env an environment that has vLLM"
        return CheckResult(_MODULES[engine], "failed", f"not installed in {environment}", hint)
    message = f"not installed; clearspan's `{engine}` extra has it"
    return CheckResult(_MODULES[engine], "skipped", message)


def _check_for_two_onnx_builds() -> Iterator[CheckResult]:
    if installed_version("onnxruntime") and installed_version("onnxruntime-gpu"):
        yield CheckResult(
            "onnxruntime-gpu",
            "warning",
            "`onnxruntime` is installed too, and the two overwrite each other's files",
            "uninstall both, and then install only one",
        )


def _document(section: str, result: CheckResult) -> Document:
    def shareable(text: str) -> str:
        return clip(scrub(text, os.environ), _MAX_TEXT_CHARS)

    return {
        "section": section,
        "name": result.name,
        "status": result.status,
        "message": shareable(result.message),
        "hint": shareable(result.hint),
        "log": list(map(shareable, result.log)),
    }
