"""Turns sentences into token ids, padded to the longest sentence of their request."""

from __future__ import annotations  # Triton adds the classes to pb_utils after this import

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

MAX_TOKENS = 256  # where sentence-transformers cuts this model's input


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        settings = json.loads(Path(__file__).with_name("tokenizer.json").read_bytes())
        # As published it pads everything to 128 tokens, and the methods that change this differ
        # between releases of `tokenizers`. The file's format does not.
        settings["padding"] = None
        settings["truncation"]["max_length"] = MAX_TOKENS
        tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
        # From tokenizers 1.0 on, only a compiled tokenizer can encode.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[:, 0]
        rows = [self.tokenizer.encode(text.decode(errors="replace")).ids for text in texts]
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            mask[index, : len(row)] = 1
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("input_ids", ids),
                pb_utils.Tensor("attention_mask", mask),
                pb_utils.Tensor("token_type_ids", np.zeros_like(ids)),
            ]
        )
