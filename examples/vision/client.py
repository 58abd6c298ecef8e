"""Names what is in each picture, with Triton's own gRPC client."""

import argparse
import sys
import uuid
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException


def classify(address: str, picture: bytes, request_id: str) -> list[tuple[str, float]]:
    """`picture` is a file's contents. Returns the likeliest classes, with their probabilities."""
    image = triton.InferInput("IMAGE", [1, 1], "BYTES")
    image.set_data_from_numpy(np.array([[picture]], object))
    with triton.InferenceServerClient(address) as client:
        result = client.infer("classify", [image], request_id=request_id)
    labels = [label.decode() for label in result.as_numpy("LABELS")[0]]
    return list(zip(labels, result.as_numpy("PROBABILITIES")[0].tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", type=Path, help="JPEG, PNG or WebP files")
    parser.add_argument("--address", metavar="HOST:PORT", default="127.0.0.1:8001")
    arguments = parser.parse_args()
    for path in arguments.pictures:
        request_id = f"example-{uuid.uuid4().hex[:6]}"
        try:
            classes = classify(arguments.address, path.read_bytes(), request_id)
        except (OSError, InferenceServerException) as error:
            sys.exit(f"{path}: {error}")
        print(path)
        for label, probability in classes:
            print(f"  {probability:4.0%}  {label}")
    print(f"\nSee its steps with: clearspan trace {request_id}")


if __name__ == "__main__":
    main()
