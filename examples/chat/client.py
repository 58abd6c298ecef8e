"""Asks the `chat` ensemble a question over a gRPC stream, and prints the answer as it comes."""

import argparse
import queue
import sys

import numpy as np
import tritonclient.grpc as triton


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="127.0.0.1:8001")
    arguments = parser.parse_args()

    question = triton.InferInput("question", [1], "BYTES")
    question.set_data_from_numpy(np.array([arguments.question], dtype=object))
    events = queue.SimpleQueue()
    with triton.InferenceServerClient(arguments.url) as client:
        client.start_stream(lambda result, error: events.put((result, error)))
        client.async_stream_infer("chat", [question], enable_empty_final_response=True)
        while True:
            result, error = events.get()
            if error:
                sys.exit(str(error))
            if (text := result.as_numpy("text")) is not None:
                print(text.item().decode(), end="", flush=True)
            if result.get_response().parameters["triton_final_response"].bool_param:
                break
    print()


if __name__ == "__main__":
    main()
