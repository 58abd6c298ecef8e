"""IN is "model text": sends the text to that model, and echoes IN if all goes well."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        notes = Path(json.loads(Path(__file__).with_name("settings.json").read_text())["notes"])
        with (notes / "started").open("a") as file:
            file.write(f"{os.getpid()}\n")

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        order = pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()
        model, _, text = order[0].decode().partition(" ")
        call = pb_utils.InferenceRequest(
            model_name=model,
            inputs=[pb_utils.Tensor("IN", np.array([text], dtype=object))],
            requested_output_names=["OUT"],
        )
        for response in call.exec(decoupled=True) if model == "streamer" else [call.exec()]:
            if response.has_error():
                return pb_utils.InferenceResponse(output_tensors=[], error=response.error())
        return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", order)])
