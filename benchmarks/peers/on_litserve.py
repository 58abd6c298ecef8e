"""The small model on LitServe, taking the same JSON: `python on_litserve.py PORT`."""

import sys

import litserve
import numpy as np


class Echo(litserve.LitAPI):
    def decode_request(self, request):
        (tensor,) = request["inputs"]
        return np.array(tensor["data"], np.float32).reshape(tensor["shape"])

    def predict(self, values):
        return values + 1

    def encode_response(self, values):
        tensor = {"name": "Y", "datatype": "FP32", "shape": values.shape}
        return {"outputs": [tensor | {"data": values.ravel().tolist()}]}


if __name__ == "__main__":
    server = litserve.LitServer(Echo(api_path="/v2/models/echo/infer"), accelerator="cpu")
    server.run("127.0.0.1", int(sys.argv[1]), log_level="warning", generate_client_file=False)
