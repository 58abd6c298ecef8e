"""The child process that asks the CUDA driver for its devices, and prints the answer as JSON.

`gpus.py` runs this file as a script, with the time limit in seconds as its argument. It uses only
the standard library, so that it can start without site-packages, in a few milliseconds.
"""

import ctypes
import json
import os
import sys

_DRIVER = "libcuda.so.1"
# These are values of CUdevice_attribute, in cuda.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class _DriverCallError(Exception):
    """A call to the driver failed. The arguments are the function's name and its CUresult."""


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if result := getattr(driver, function)(*arguments):
        raise _DriverCallError(function, result)


def _integer(driver: ctypes.CDLL, function: str, *arguments: object) -> int:
    """Call a function that returns an integer through its first argument."""
    value = ctypes.c_int()
    _call(driver, function, ctypes.byref(value), *arguments)
    return value.value


def _describe_device(driver: ctypes.CDLL, index: int) -> dict[str, object]:
    device = _integer(driver, "cuDeviceGet", index)
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    memory = ctypes.c_size_t()
    _call(driver, "cuDeviceGetName", name, len(name), device)
    # For a MIG instance, the first version gives the whole GPU's UUID. CUDA 11.4 added the second.
    has_second = hasattr(driver, "cuDeviceGetUuid_v2")
    _call(driver, "cuDeviceGetUuid_v2" if has_second else "cuDeviceGetUuid", uuid, device)
    _call(driver, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    groups = (uuid.raw[:4], uuid.raw[4:6], uuid.raw[6:8], uuid.raw[8:10], uuid.raw[10:])
    return {
        "name": name.value.decode(errors="replace"),
        "uuid": "-".join(group.hex() for group in groups),
        "memory_bytes": memory.value,
        "capability": [
            _integer(driver, "cuDeviceGetAttribute", attribute, device)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        ],
    }


def _describe_error(driver: ctypes.CDLL, function: str, result: int) -> str:
    name, text = ctypes.c_char_p(), ctypes.c_char_p()
    driver.cuGetErrorName(result, ctypes.byref(name))
    driver.cuGetErrorString(result, ctypes.byref(text))
    meaning = f" ({text.value.decode()})" if text.value else ""
    return f"{function} returned {name.value.decode() if name.value else result}{meaning}"


def _query() -> dict[str, object]:
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError as error:
        return {"load_error": str(error)}
    answer: dict[str, object] = {}
    try:
        # This call needs no cuInit, so a driver that cannot start still gives its version.
        answer["cuda_version"] = _integer(driver, "cuDriverGetVersion")
        _call(driver, "cuInit", 0)
        count = _integer(driver, "cuDeviceGetCount")
        answer["devices"] = [_describe_device(driver, index) for index in range(count)]
    except _DriverCallError as error:
        answer |= {"result": error.args[1], "call_error": _describe_error(driver, *error.args)}
    return answer


def main() -> None:
    # The alarm ends a hung driver's process even if the parent has been killed meanwhile.
    ctypes.CDLL(None).alarm(int(float(sys.argv[1])) + 5)
    answers = os.dup(1)
    os.dup2(2, 1)  # What the driver prints must not mix with the answer.
    answer = _query()

    os.write(answers, json.dumps(answer).encode())
    os._exit(0)  # The driver's exit handlers can take seconds, and nothing is left to save.


if __name__ == "__main__":
    main()
