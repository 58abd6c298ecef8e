"""Starts the server under test and talks to it as a user's program would."""

from .clients import (
    Client,
    Stream,
    grpc_request,
    json_tensor,
    pack,
    rejected,
    sse_events,
    unpack,
)
from .launch import LENIENT
from .repository import (
    DECOUPLED,
    NUMBERS,
    Model,
    ensemble,
    inp,
    out,
    param,
    probe,
    python_model,
    scale,
    step,
)
from .server import Server
from .util import TIMEOUT, assert_same, floats, ints, strings, subset, wait_until

__all__ = [
    "DECOUPLED",
    "LENIENT",
    "NUMBERS",
    "TIMEOUT",
    "Client",
    "Model",
    "Server",
    "Stream",
    "assert_same",
    "ensemble",
    "floats",
    "grpc_request",
    "inp",
    "ints",
    "json_tensor",
    "out",
    "pack",
    "param",
    "probe",
    "python_model",
    "rejected",
    "scale",
    "sse_events",
    "step",
    "strings",
    "subset",
    "unpack",
    "wait_until",
]
