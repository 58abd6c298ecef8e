"""OUT is the total of IN so far in the sequence. It would restart from 0 in silence."""

import json
import os
import time
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.notes = Path(
            json.loads(Path(__file__).with_name("settings.json").read_text())["notes"]
        )
        self.totals: dict[int, Any] = {}

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        value = pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()
        if value.item() < 0:
            with (self.notes / "stuck").open("a") as file:
                file.write(f"{os.getpid()}\n")
            time.sleep(60)
        key = request.correlation_id()
        self.totals[key] = self.totals.get(key, 0) + value
        return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", self.totals[key])])
