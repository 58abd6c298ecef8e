"""`clearspan doctor`: its flags and its output. The work is done in the package `doctor`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from .output import remark, show_json, terminal


class EngineName(StrEnum):
    """The choices of --engine."""

    PYTHON = "python"
    ONNX = "onnx"
    TORCH = "torch"
    VLLM = "vllm"


def _port_option(service: str, purpose: str) -> Any:
    """Make a flag that reads the same variable as that of `clearspan serve`."""
    variable = f"CLEARSPAN_{service}_PORT"
    return typer.Option(min=0, max=65535, metavar="PORT", envvar=variable, help=purpose)


def _environment_folder(given: Path | None) -> Path | None:
    """Take an environment's folder or its bin/python, as `serve` does."""
    if given is None:
        return None
    # Links are not followed, since a virtualenv's Python links to one that lacks its packages.
    given = given.absolute()
    folder = given if given.is_dir() else given.parent.parent
    if not (folder / "bin/python").is_file():
        raise typer.BadParameter("give a virtualenv's or conda environment's folder")
    return folder


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    engine: Annotated[
        list[EngineName] | None, typer.Option(help="Try only this engine. May be repeated.")
    ] = None,
    http_port: Annotated[int, _port_option("HTTP", "The HTTP port to check.")] = 8000,
    grpc_port: Annotated[int, _port_option("GRPC", "The gRPC port to check.")] = 8001,
    metrics_port: Annotated[int, _port_option("METRICS", "The metrics port to check.")] = 8002,
    ui_port: Annotated[int, _port_option("UI", "The console's port to check.")] = 8003,
    address: Annotated[
        str, typer.Option(metavar="HOST", help="The local address on which to check the ports.")
    ] = "0.0.0.0",
    llm_env: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            envvar="CLEARSPAN_LLM_ENV",
            exists=True,
            callback=_environment_folder,
            help="The environment that has vLLM, if this one does not.",
        ),
    ] = None,
    timeout_secs: Annotated[
        int,
        typer.Option(
            min=1, max=86400, metavar="SECS", help="The time for each import, load and request."
        ),
    ] = 300,
) -> None:
    """Check that this machine can serve models, and print a report to paste into a bug.

    It runs a tiny model through each installed engine on each device, and downloads nothing. Exits
    with 1 if a check fails. An engine that is not installed, or no GPU, is not a failure.
    """
    from ..doctor.examination import DoctorOptions, examine
    from ..render.terminal.doctor import doctor_report

    ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port, "ui": ui_port}
    engines = [name.value for name in EngineName if not engine or name in engine]
    document = examine(DoctorOptions(address, ports, engines, timeout_secs, llm_env), _progress)
    if as_json:
        show_json(document)
    else:
        terminal().print(doctor_report(document), soft_wrap=True)
    if not document["ok"]:
        raise typer.Exit(1)


def _progress(activity: str) -> None:
    if sys.stderr.isatty():
        remark(f"{activity}...")
