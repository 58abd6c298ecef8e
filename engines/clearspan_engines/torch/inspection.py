"""Reads a saved module against its config, at load and for `clearspan check`."""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..sdk.batch_flow import fixed_reshapes, reshape_flaws
from ..sdk.codes import LOAD_FAILED
from ..sdk.inspection import CannotInspect, Flaw, fixed_input_flaws, input_ranks, training_flaws
from ..sdk.server_tensors import supplied_inputs
from .misbinding import misbinding_flaws
from .modules import Module, NotAModule, kind_of_file
from .naming import NamingError, match_inputs, output_positions
from .operators import Computed, Program
from .steps import step_of
from .training import training_operations


def inspect_file(name: str, file: Path, config: dict[str, Any], *, completes: bool) -> list[Flaw]:
    """Open a file on the CPU, and return its flaws. Raises CannotInspect."""
    try:
        kind = kind_of_file(file)
    except NotAModule as error:
        raise CannotInspect(str(error)) from None
    if find_spec("torch") is None:
        raise CannotInspect("PyTorch is not installed")
    torch = import_module("torch")
    try:
        return list(find_flaws(name, kind(torch, file, torch.device("cpu")), config))
    except NamingError as error:
        return [Flaw(LOAD_FAILED, f"model `{name}` would fail to load: {error}", error.hint, {})]


def find_flaws(name: str, module: Module, config: dict[str, Any]) -> Iterator[Flaw]:
    """Yield the flaws of a module under its config. Raises NamingError if the inputs do not fit."""
    inputs = [tensor["name"] for tensor in config["input"]] + supplied_inputs(config)
    bound = {} if module.takes_dict else match_inputs(inputs, module.arguments, module.required)
    yield from misbinding_flaws(name, "input", bound, module.arguments)

    places = output_positions(config)
    results = module.result_names()
    taken = {output: results[place] for output, place in places.items() if place < len(results)}
    yield from misbinding_flaws(name, "output", taken, results)

    program = module.program()
    yield from training_flaws(name, list(training_operations(program.calls)))
    if config["max_batch_size"] > 1:
        yield from _batch_flaws(name, program, config, bound, places)


def _batch_flaws(
    name: str,
    program: Program,
    config: dict[str, Any],
    bound: dict[str, str],
    places: dict[str, int],
) -> Iterator[Flaw]:
    """`bound` gives each input's argument, and `places` each output's place among the results."""
    max_batch_size, ranks = config["max_batch_size"], input_ranks(config)
    batched = {tensor: argument for tensor, argument in bound.items() if tensor in ranks}
    rows = {t: program.fixed_rows[a] for t, a in batched.items() if a in program.fixed_rows}
    remedy = "export it with that dimension in `dynamic_shapes`, from an example of several rows"
    yield from fixed_input_flaws(name, rows, max_batch_size, remedy)

    value_ranks = {program.inputs[a]: ranks[t] for t, a in batched.items() if a in program.inputs}
    for call in program.calls if not bound else ():
        # A module that takes one dict looks each input up by its name.
        key, source = call.arguments.get("key"), call.arguments.get("self")
        is_lookup = call.operator == "getitem" and isinstance(source, Computed)
        if is_lookup and isinstance(key, str) and key in ranks:
            value_ranks[call.outputs[0]] = ranks[key]
    served = [value for key, value in program.results.items() if key in {*places, *places.values()}]
    steps = filter(None, map(step_of, program.calls))
    yield from reshape_flaws(name, fixed_reshapes(steps, value_ranks, served), max_batch_size)
