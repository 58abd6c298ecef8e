"""One stage of a pipeline. Its config's parameters give its costs, in milliseconds.

Each request computes for `cpu`, waits for `io`, and then calls the model `callee`. A batch then
takes `device` plus `device_row` for each request, on a device that all the instances share, as they
would share a GPU.
"""

import fcntl
import hashlib
import json
import time
from pathlib import Path

import triton_python_backend_utils as pb_utils

BLOCK = bytes(16384)


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        given = {key: value["string_value"] for key, value in parameters.items()}
        self.callee = given.pop("callee", None)
        self.secs = {key: float(value) / 1000 for key, value in given.items()}
        self.device = Path(__file__).open()  # noqa: SIM115 - The lock on this file is the device.

    def execute(self, requests):
        values = [self.prepare(request) for request in requests]
        if "device" in self.secs:
            fcntl.flock(self.device, fcntl.LOCK_EX)
            time.sleep(self.secs["device"] + self.secs["device_row"] * len(requests))
            fcntl.flock(self.device, fcntl.LOCK_UN)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + 1)]) for x in values]

    def prepare(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "X")
        done = time.thread_time() + self.secs.get("cpu", 0)
        while time.thread_time() < done:
            hashlib.sha256(BLOCK)
        if "io" in self.secs:
            time.sleep(self.secs["io"])
        if self.callee:
            call = pb_utils.InferenceRequest(
                model_name=self.callee, requested_output_names=["Y"], inputs=[x]
            )
            x = pb_utils.get_output_tensor_by_name(call.exec(), "Y")
        return x.as_numpy()
