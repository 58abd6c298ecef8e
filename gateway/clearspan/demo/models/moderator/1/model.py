"""Flags spam. It is not decoupled, yet it sends its answer and the FINAL flag apart."""

import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            sender.send(self.judge(request))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def judge(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[0].decode()
        if not text.strip():
            error = pb_utils.TritonError("TEXT is empty", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        time.sleep(0.03 * np.random.lognormal(0, 0.2))  # This stands for a real model's work.
        verdict = np.array(["spam" if "free money" in text.lower() else "clean"], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("VERDICT", verdict)])
