"""Decodes pictures, and prepares them as the weights were evaluated."""

from __future__ import annotations  # Triton adds the classes to pb_utils after this import

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps

FORMATS = ("JPEG", "PNG", "WEBP")
SIZE = 224
KEPT = 0.95  # of the shorter side
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def prepare(data: bytes) -> np.ndarray:
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=FORMATS)).convert("RGB")
    side = min(picture.size) * KEPT
    left, top = (picture.width - side) / 2, (picture.height - side) / 2
    box = (left, top, left + side, top + side)
    square = picture.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box)
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        return [self.decode(request) for request in requests]

    def decode(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        files = pb_utils.get_input_tensor_by_name(request, "IMAGE").as_numpy()[:, 0]
        try:
            pixels = np.stack([prepare(data) for data in files])
        except (OSError, Image.DecompressionBombError) as error:
            message = f"IMAGE is not a readable JPEG, PNG or WebP file: {error}"
            refusal = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", pixels)])
