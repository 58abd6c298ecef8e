"""Turns --llm into a repository of one model, in a temporary folder.

From there on it is a vLLM model like any other. Its model.json has the names that the gateway must
know, and under `command_line` the flags that vLLM's own parser reads in the worker.
"""

import dataclasses
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from clearspan_engines.checks.model_json import COMMAND_LINE, LISTENER_KEYS
from clearspan_engines.findings.finding import near_match

from ..llm_arguments import as_option, take_list
from ..settings import SettingError, Settings
from . import layout
from .config.schema import empty_config

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?|\w+://.+")
_MODEL_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,199}", re.ASCII)
# This runs without the working directory in its path, where a checkout of vLLM would mislead it.
_FIND_VLLM = (
    "import importlib.util, sys; del sys.path[0]; sys.exit(not importlib.util.find_spec('vllm'))"
)
_FIND_SECS = 60


@contextmanager
def llm_repository(settings: Settings) -> Iterator[Settings]:
    """Yield the settings with the repository of --llm added, if any. Raises SettingError."""
    if not settings.llm:
        yield settings
        return
    model_json, name = llm_model_json(settings), llm_model_name(settings)
    _refuse_taken_name(name, settings)
    environment = _environment_with_vllm(settings.llm_env)
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="clearspan-llm-"))
            # systemd clears old temporary files unless they are locked, and a restart needs these.
            stack.callback(os.close, lock := os.open(scratch, os.O_RDONLY))
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_SH)
            repository = Path(scratch, "llm")
            _write_model(repository / name, model_json, environment)
        except OSError as error:
            raise SettingError(f"--llm needs a writable folder in TMPDIR: {error}") from None
        is_explicit = settings.model_control_mode == "explicit"
        load_model = (*settings.load_model, name) if is_explicit else settings.load_model
        yield dataclasses.replace(
            settings,
            model_repository=(*settings.model_repository, repository),
            load_model=load_model,
        )


def llm_model_name(settings: Settings) -> str:
    """Name the model of --llm for traces, metrics and Triton's routes, or return "" if it has none.

    That is the last part of its first served name, such as `SmolLM2-135M-Instruct`.
    """
    if not settings.llm:
        return ""
    served_names, _ = take_list(settings.llm_arg, "--served-model-name")
    last_part = Path([*served_names, settings.llm][0]).name
    name = re.sub(r"[^\w.-]+", "-", last_part, flags=re.ASCII).strip("-._")
    return name if _MODEL_NAME.fullmatch(name) else "llm"


def llm_model_json(settings: Settings) -> dict[str, Any]:
    """Return the contents of the model's model.json. Raises SettingError."""
    try:
        served_names, words = take_list(settings.llm_arg, "--served-model-name")
        adapters, words = take_list(words, "--lora-modules")
    except ValueError as error:
        raise SettingError(str(error)) from None
    _refuse_listener_flags(words)
    values: dict[str, Any] = {
        "model": _located(settings.llm),
        "served_model_name": served_names or [settings.llm],
    }
    if adapters:
        values |= {"enable_lora": True, "lora_modules": list(map(_adapter, adapters))}
    return values | {COMMAND_LINE: words}


def _refuse_listener_flags(words: list[str]) -> None:
    """Name all such flags at once. The worker would find only the first, after a slow import."""
    given = {word.partition("=")[0].replace("_", "-") for word in words}
    advice = [
        f"in place of {option}, use {ours}"
        for key, ours in LISTENER_KEYS.items()
        if (option := as_option(key)) in given
    ]
    if advice:
        raise SettingError(
            "clients connect to clearspan and not to vLLM, and clearspan's own flags go before "
            f"`--`: {'; '.join(advice)}"
        )


def _located(name: str) -> str:
    """Return a folder's full path, or a hub's name as it is. Raises SettingError for neither."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if layout.is_folder(path) and not layout.names_in(path):
        raise SettingError(f"--llm {name}: the folder is empty, or cannot be listed")
    if layout.exists(path):
        return str(path.absolute())
    if _HUB_NAME.fullmatch(name):
        return name
    meant = near_match(path.name, layout.names_in(path.parent))
    hint = f"did you mean {path.parent / meant}?" if meant else "a hub's names look like OWNER/NAME"
    raise SettingError(f"--llm {name}: there is no such folder; {hint}")


def _adapter(text: str) -> str:
    """Return one value of --lora-modules as NAME=PATH. vLLM takes a JSON object too."""
    name, _, path = text.partition("=")
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            name, path = fields.get("name", ""), fields.get("path", "")
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise SettingError(f"--lora-modules {text}: write each adapter as NAME=PATH")
    return f"{name}={path}"


def _refuse_taken_name(name: str, settings: Settings) -> None:
    for repository in settings.repository_folders:
        if layout.is_folder(repository / name):
            raise SettingError(
                f"--llm would make a model `{name}`, which {repository} has already; "
                "name it with `-- --served-model-name NAME`"
            )


def _environment_with_vllm(given: Path | None) -> Path | None:
    """Return the folder of --llm-env, once its Python has found vLLM. Raises SettingError."""
    if given is None:
        if not _has_vllm(Path(sys.executable)):
            program = shutil.which("vllm")
            folder = Path(program).resolve().parent.parent if program else "FOLDER"
            raise SettingError(
                f"--llm needs vLLM, which {sys.executable} does not have; name an environment "
                f"that has it with `--llm-env {folder}`, or in clearspan's checkout run "
                f"`{sys.executable} -m pip install '.[vllm]'`"
            )
        return None
    # Links are not followed, since a virtualenv's Python links to one that lacks its packages.
    given = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 - as above
    if not layout.exists(given):
        raise SettingError(f"--llm-env {given}: there is no such file or folder")
    folder = given if layout.is_folder(given) else given.parent.parent
    pythons = (folder / "bin" / name for name in ("python", "python3"))
    python = next(filter(layout.exists, pythons), None)
    if python is None or not (folder == given or python.samefile(given)):
        raise SettingError(
            f"--llm-env {given}: give a virtualenv's or conda environment's folder, or the "
            "bin/python in it"
        )
    if not _has_vllm(python):
        raise SettingError(
            f"--llm-env {given} does not have vLLM; run `{python} -m pip install vllm`"
        )
    return folder


def _has_vllm(python: Path) -> bool:
    """Look for vLLM without importing it, which takes many seconds."""
    try:
        done = subprocess.run([python, "-c", _FIND_VLLM], capture_output=True, timeout=_FIND_SECS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SettingError(f"--llm cannot run {python}: {error}") from None
    return done.returncode == 0


def _write_model(directory: Path, model_json: dict[str, Any], environment: Path | None) -> None:
    config = empty_config()
    config.backend = "vllm"
    group = config.instance_group.add()
    group.kind = group.KIND_MODEL  # vLLM then chooses its devices, as under `vllm serve`.
    if environment:
        config.parameters["EXECUTION_ENV_PATH"].string_value = str(environment)
    (directory / "1").mkdir(parents=True)
    (directory / "config.pbtxt").write_text(text_format.MessageToString(config), encoding="utf-8")
    (directory / "1/model.json").write_text(json.dumps(model_json, indent=2))
