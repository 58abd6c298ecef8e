"""The parts of an inference request that are the same in every wire format."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

from msgspec import Struct

from clearspan_engines.findings.catalogue.requests import REQUEST_TOO_LARGE
from clearspan_engines.findings.catalogue.tensors import BYTE_SIZE_MISMATCH
from clearspan_engines.findings.finding import Fault, name_list, near_match
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options
from clearspan_engines.protocol.tensors import DTYPES, Tensor, element_bounds, total_bytes

from ..settings import Settings
from ..tracing.ids import Parent, parse_traceparent
from ..transport.refusals import malformed, too_large
from .offload import INLINE_COPY_BYTES, charge, compute, leave_loop
from .shared_memory import SharedMemoryInput, SharedMemoryRegions, SharedMemorySlice, SliceContents

SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
MAX_RANK = 32  # This is numpy's limit.
# Beyond this many inputs, checks that are quick for each one can add up to a long time.
MANY_TENSORS = 32
# A request may have this many values apart from tensor data: parameters, sizes and so on.
MAX_VALUES = 100_000
_FEW_ELEMENTS = 1024
_PARAMETER_TYPES = (bool, int, float, str)


class RequestedOutput(Struct, frozen=True, gc=False):
    """How a client wants one output. `binary` is None if the request's default applies."""

    binary: bool | None = None
    classes: int = 0
    shared_memory: SharedMemorySlice | None = None


AS_IS = RequestedOutput()


def read_options(id: str, parameters: dict[str, Any]) -> Options:
    """Take the reserved parameters out, and leave the rest for the model. Raises Fault."""
    options = Options(id)
    if not parameters:
        return options
    own = options.parameters = {}
    for key, value in parameters.items():
        if key == "sequence_id":
            options.sequence_id = value if type(value) is str else _whole_number(key, value)
        elif key in ("sequence_start", "sequence_end"):
            if read_flag(key, value):
                options.flags |= SEQUENCE_START if key == "sequence_start" else SEQUENCE_END
        elif key == "priority":
            options.priority = _whole_number(key, value)
        elif key == "timeout":
            options.timeout_us = _whole_number(key, value)
        elif value is None or key == "binary_data_output" or key.startswith("triton_"):
            continue
        else:
            own[key] = check_parameter(key, value)
    return options


def check_parameter(key: str, value: Any) -> Any:
    """Return the value if a model can be given it as a parameter. Raises Fault."""
    if type(value) in _PARAMETER_TYPES and (type(value) is not int or -(2**63) <= value < 2**64):
        return value
    raise malformed(
        f"the parameter `{key[:200]}` is not a string, a 64-bit number or a boolean",
        "send lists and objects as JSON in a string, or as an input tensor",
    )


def read_flag(key: str, value: Any) -> bool:
    if type(value) is not bool:
        raise malformed(f"the parameter `{key}` must be true or false", "send it as a boolean")
    return value


def _whole_number(key: str, value: Any) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**64 or value != int(value):
        message = f"the parameter `{key}` must be a whole number from 0 to 2^64 - 1"
        raise malformed(message, "send it as an integer")
    return int(value)


def read_parent(headers: dict[bytes, bytes]) -> Parent | None:
    """Return the trace context in a request's `traceparent` header, if it has a valid one."""
    traceparent = headers.get(b"traceparent")
    return parse_traceparent(traceparent.decode("latin-1")) if traceparent else None


def forwarded_headers(
    headers: dict[bytes, bytes], pattern: re.Pattern[str], secret: Iterable[str]
) -> dict[str, str]:
    """Pick the headers that become parameters. They cannot set the reserved ones."""
    texts = {k.decode(errors="replace"): v.decode(errors="replace") for k, v in headers.items()}
    reserved = (*SEQUENCE_PARAMETERS, "priority", "timeout", *secret)
    return {
        key: value for key, value in texts.items() if key not in reserved and pattern.search(key)
    }


def read_requested_output(
    name: str, parameters: dict[str, Any], regions: SharedMemoryRegions
) -> RequestedOutput:
    binary = parameters.get("binary_data")
    wanted = RequestedOutput(
        None if binary is None else read_flag("binary_data", binary),
        _whole_number("classification", parameters.get("classification", 0)),
        regions.find_slice(name, parameters),
    )
    if wanted.classes and wanted.shared_memory:
        message = f"output `{name[:200]}` asks for both classification and shared memory"
        raise malformed(message, "ask for one of them")
    return wanted


def too_many_tensors(limit: int) -> Fault:
    problem = "the request names more than {} inputs or outputs"
    return too_large(problem, "--max-request-tensors", limit)


def check_value_count(count: int) -> None:
    """Raise a Fault past MAX_VALUES, since the event loop handles each value as an object."""
    if count > MAX_VALUES:
        raise Fault(
            REQUEST_TOO_LARGE(
                f"the request holds more than {MAX_VALUES} values that are not tensor data",
                "send bulk data as an input tensor, not as parameters or other fields",
                limit=MAX_VALUES,
            )
        )


def read_slice(shm: SharedMemorySlice, earlier: list[Tensor], settings: Settings) -> SliceContents:
    """Copy an input out of shared memory, unless it and the `earlier` inputs are too large.

    Without that limit, a short request could have one large region copied thousands of times.
    """
    total = shm.size + total_bytes(earlier)
    if total > settings.max_request_bytes:
        problem = "the request's inputs in shared memory are larger than {} bytes"
        raise too_large(problem, "--max-request-bytes", settings.max_request_bytes)
    if total > INLINE_COPY_BYTES:
        leave_loop()
        charge(total)
    return SliceContents(shm.read(), shm)


@lru_cache(maxsize=4096)
def check_layout(name: str, datatype: str, shape: tuple[int, ...], max_elements: int) -> int:
    """Check what must hold before a tensor's data is read, and return its count of elements.

    Cut `name` short first, because the cache would keep one of any length alive.
    """
    if datatype not in DTYPES:
        meant = near_match(datatype.removeprefix("TYPE_").replace("STRING", "BYTES"), DTYPES)
        raise malformed(
            f"input `{name}` has the unknown datatype `{datatype[:40]}`",
            f"did you mean `{meant}`?" if meant else f"use one of {name_list(DTYPES, 20)}",
        )
    if len(shape) > MAX_RANK or (shape and not 0 <= min(shape) <= max(shape) < 2**63):
        raise malformed(
            f"input `{name}` has the impossible shape {str(list(shape[:40]))[:200]}",
            f"give its real sizes, at most {MAX_RANK} of them; -1 belongs only in a config",
        )
    # A zero makes the tensor empty, but numpy still multiplies the other sizes.
    if (math.prod(shape) or math.prod(filter(None, shape))) > max_elements:
        problem = f"the shape {list(shape)} of input `{name}` multiplies to more than {{}}"
        # The shape is wrong, however few bytes came with it.
        finding = too_large(problem, "--max-tensor-elements", max_elements).finding
        raise Fault(finding.with_status("INVALID_ARG"))
    return math.prod(shape)


def raw_tensor(name: str, datatype: str, shape: tuple[int, ...], data: Any) -> Tensor:
    """Make a tensor from a client's bytes or `SliceContents`, checking the count of BYTES elements.

    The sizes of other datatypes are checked later, when the model validates its inputs.
    """
    if type(data) is SliceContents:
        checked = raw_tensor(name, datatype, shape, data.data)
        return SharedMemoryInput(name, datatype, shape, checked.data, data.source)
    if datatype == "BYTES":
        expected = math.prod(shape)
        problem = _element_problem(data, expected, _FEW_ELEMENTS)
        if problem is None:
            problem = compute(len(data), _element_problem, data, expected, None)
        if problem:
            raise Fault(
                BYTE_SIZE_MISMATCH(
                    f"the client sent {len(data)} bytes for input `{name[:200]}`, BYTES "
                    f"{list(shape)}, but {problem}",
                    "put its length, as 4 little-endian bytes, before each element",
                    actual_bytes=len(data),
                )
            )
    return Tensor(name, datatype, shape, data)


def _element_problem(data: bytes | memoryview, expected: int, give_up_at: int | None) -> str | None:
    """Name a BYTES tensor's problem: "" if it has none, or None if it is too long to tell."""
    try:
        count = sum(1 for _ in islice(element_bounds(data), give_up_at))
    except ValueError as error:
        return str(error)
    if count == give_up_at:
        return None
    return "" if count == expected else f"they hold {count} elements, not {expected}"
