"""Writes single Python models for the tests of `clearspan.testing.load_model`."""

import textwrap

from .repository import NUMBERS, Model

HEAD = """\
import asyncio, json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def read(request, name="IN"):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()

def reply(values, dtype=np.int32):
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array(values, dtype))])

def call(model, values, outputs=("OUT",)):
    inputs = [pb_utils.Tensor("IN", np.array(values, np.int32))]
    return pb_utils.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=list(outputs)
    )

def out(response):
    return pb_utils.get_output_tensor_by_name(response, "OUT").as_numpy()

class TritonPythonModel:
"""


def write_model(repository, methods, config=NUMBERS, *, name="m", files=None):
    """Write a model whose class has these methods, and return its folder."""
    source = HEAD + textwrap.indent(textwrap.dedent(methods), "    ")
    config = f'backend: "python"\n{config}' if config is not None else None
    files = {"1/model.py": source} | (files or {})
    Model(name, None, config, files=files, verbatim=True).write(repository)
    return repository / name


def answering(expression):
    """Return an `execute` that answers each request, whose input is `x`, with an expression."""
    return f"""
        def execute(self, requests):
            return [{expression} for request in requests for x in [read(request)]]
    """
