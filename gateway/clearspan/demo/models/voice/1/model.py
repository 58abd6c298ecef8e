"""Streams a short tone for each letter of a text.

Faulty on purpose: the echo is appended to the audio, not mixed in, so each chunk doubles.
"""

import numpy as np
import triton_python_backend_utils as pb_utils

SAMPLES = np.arange(64, dtype=np.float32)


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            self.speak(request)

    def speak(self, request: pb_utils.InferenceRequest) -> None:
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[0]
        sender = request.get_response_sender()
        audio = np.zeros_like(SAMPLES)
        for letter in text:
            if sender.is_cancelled():
                break
            tone = np.resize(np.sin(SAMPLES * letter / 256), audio.size)
            audio = np.append(tone, audio / 2)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("AUDIO", audio)]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
