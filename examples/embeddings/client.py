"""Ranks sentences by how close they are in meaning to the first, with Triton's own client."""

import argparse
import sys
import uuid
from typing import Any

import numpy as np
import numpy.typing as npt
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

PROTOCOLS: dict[str, tuple[Any, str]] = {
    "http": (tritonclient.http, "127.0.0.1:8000"),
    "grpc": (tritonclient.grpc, "127.0.0.1:8001"),
}
SENTENCES = [
    "How do I reset my password?",
    "The train leaves at noon.",
    "I forgot my login details and cannot get into my account.",
    "Where can I change my email address?",
]


def embed(api: Any, address: str, sentences: list[str], request_id: str) -> npt.NDArray[np.float32]:
    """`api` is tritonclient.http or tritonclient.grpc. Returns a row for each sentence."""
    text = api.InferInput("TEXT", [len(sentences), 1], "BYTES")
    text.set_data_from_numpy(np.array([[sentence.encode()] for sentence in sentences], object))
    with api.InferenceServerClient(address) as client:
        result = client.infer("embeddings", [text], request_id=request_id)
    return np.asarray(result.as_numpy("EMBEDDING"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--protocol", choices=PROTOCOLS, default="http")
    parser.add_argument("--address", metavar="HOST:PORT", help="default: this machine")
    arguments = parser.parse_args()
    api, default_address = PROTOCOLS[arguments.protocol]
    address = arguments.address or default_address
    request_id = f"example-{uuid.uuid4().hex[:6]}"
    try:
        embeddings = embed(api, address, arguments.sentences, request_id)
    except (OSError, InferenceServerException) as error:
        sys.exit(f"no embeddings from {address}: {error}")

    similarities = embeddings @ embeddings[0]
    for index in np.argsort(-similarities):
        print(f"{similarities[index]:5.2f}  {arguments.sentences[index]}")
    print(f"\nSee its steps with: clearspan trace {request_id}")


if __name__ == "__main__":
    main()
