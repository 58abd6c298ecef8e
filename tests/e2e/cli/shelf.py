"""The models that the commands are tried on, and ways to send them requests."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from harness import TIMEOUT, ensemble, inp, json_tensor, out, python_model, step, strings
from harness.launch import CLEARSPAN

TOKENIZER = python_model(
    "tokenizer",
    "max_batch_size: 8\n" + inp("TEXT", "STRING", [1]) + out("IDS", "INT32", [-1]),
    """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.tokenize(request) for request in requests]

        def tokenize(self, request):
            text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy().item().decode()
            print(f"tokenizing {text[:200]}")
            if text.startswith("fail"):
                raise ValueError(text)
            ids = np.array([[len(word) for word in text.split()]], np.int32)
            if text == "wrong type":
                ids = ids.astype(np.float64)
            return pb_utils.InferenceResponse([pb_utils.Tensor("IDS", ids)])
    """,
)
# It pads a batch to its longest member, as real encoders do.
ENCODER_SOURCE = """
    import time

    class TritonPythonModel:
        def execute(self, requests):
            batch = [pb_utils.get_input_tensor_by_name(r, "IDS").as_numpy() for r in requests]
            longest = max(ids.shape[1] for ids in batch)
            if longest > 512:
                raise IndexError(f"position {longest} is past the last embedding")
            time.sleep(0.003 * longest)
            vector = np.full((1, 4), np.nan if longest == 13 else 1, np.float32)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("VECTOR", vector)]) for _ in batch]
    """
ENCODER_TENSORS = (
    "max_batch_size: 3\n"
    + inp("IDS", "INT32", [-1], "allow_ragged_batch: true")
    + out("VECTOR", "FP32", [4])
)
ENCODER = python_model("encoder", ENCODER_TENSORS, ENCODER_SOURCE)
# Its batches leave only when full, or for a request that is sent alone, after a second and a half.
BATCHER = python_model(
    "batcher",
    ENCODER_TENSORS + "dynamic_batching { max_queue_delay_microseconds: 1500000 }",
    ENCODER_SOURCE,
)
EMBED = ensemble(
    "embed",
    "max_batch_size: 3\n" + inp("TEXT", "STRING", [1]) + out("VECTOR", "FP32", [4]),
    step("tokenizer", {"TEXT": "TEXT"}, {"IDS": "ids"}),
    step("encoder", {"IDS": "ids"}, {"VECTOR": "VECTOR"}),
)
TALKER = python_model(
    "talker",
    inp("COUNT", "INT32", [1])
    + out("WORD", "STRING", [1])
    + "model_transaction_policy { decoupled: true }",
    """
    import asyncio
    import support

    class TritonPythonModel:
        async def execute(self, requests):
            for request in requests:
                asyncio.create_task(self.talk(request, request.get_response_sender()))

        async def talk(self, request, sender):
            count = support.array(request, "COUNT").item()
            for index in range(abs(count)):
                await asyncio.sleep(0.002)
                word = pb_utils.Tensor("WORD", np.array([f"word{index}"], object))
                sender.send(pb_utils.InferenceResponse([word]))
            if count < 0:
                raise KeyError("no more words")
            gate = support.parameters(request).get("gate")
            while gate and not support.is_open(gate):
                await asyncio.sleep(0.01)  # the gate of talker
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)
SHOUTER = python_model(
    "shouter",
    inp("WORD", "STRING", [1]) + out("LOUD", "STRING", [1]),
    """
    import support

    class TritonPythonModel:
        def execute(self, requests):
            words = [support.array(request, "WORD").item().upper() for request in requests]
            louds = [pb_utils.Tensor("LOUD", np.array([word], object)) for word in words]
            return [pb_utils.InferenceResponse([loud]) for loud in louds]
    """,
)
SPEECH = ensemble(
    "speech",
    inp("COUNT", "INT32", [1]) + out("LOUD", "STRING", [1]),
    step("talker", {"COUNT": "COUNT"}, {"WORD": "word"}),
    step("shouter", {"WORD": "word"}, {"LOUD": "LOUD"}),
)
WAITER = python_model(
    "waiter",
    inp("TEXT", "STRING", [1]) + out("VECTOR", "FP32", [1, 4]),
    """
    import time
    import support

    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            if gate := support.parameters(request).get("gate"):
                support.signal(gate, "entered")
                while not support.is_open(gate): time.sleep(0.01)  # the gate of waiter
            text = pb_utils.Tensor("TEXT", support.array(request, "TEXT").reshape(1, 1))
            call = pb_utils.InferenceRequest(
                model_name="embed", requested_output_names=["VECTOR"], inputs=[text]
            )
            return [pb_utils.InferenceResponse(call.exec().output_tensors())]
    """,
)
HOSE = python_model(
    "hose",
    inp("COUNT", "INT32", [1])
    + out("WATER", "UINT8", [1, -1])
    + "model_transaction_policy { decoupled: true }",
    """
    import support

    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            water = pb_utils.Tensor("WATER", np.zeros((1, 1 << 19), np.uint8))
            for _ in range(support.array(requests[0], "COUNT").item()):
                sender.send(pb_utils.InferenceResponse([water]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)
MODELS = [TOKENIZER, ENCODER, BATCHER, EMBED, TALKER, SHOUTER, SPEECH, WAITER, HOSE]


def place_of(model, text):
    """`model.py:LINE` of the line that holds `text`."""
    lines = model.files["1/model.py"].splitlines()
    return f"{model.name}/1/model.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def send(server, model, arrays, **fields):
    """Returns the request's span id, whether or not it failed."""
    body = {"inputs": [json_tensor(name, array) for name, array in arrays.items()], **fields}
    return server.http.post(f"/v2/models/{model}/infer", json=body).headers["x-span-id"]


def embed(server, text, **fields):
    return send(server, "embed", {"TEXT": strings([[text.encode()]])}, **fields)


def send_batch(server, *lengths):
    """Requests to `batcher` that run as one batch, if there are three."""

    def send_one(length):
        return send(server, "batcher", {"IDS": np.ones((1, length), np.int32)})

    with ThreadPoolExecutor(len(lengths)) as pool:
        return list(pool.map(send_one, lengths))


def ask_waiter(server, **parameters):
    return send(server, "waiter", {"TEXT": strings([b"hello there"])}, parameters=parameters)


def speak(server, count, model="speech", **parameters):
    body = {"COUNT": count, "parameters": parameters}
    return server.http.post(f"/v2/models/{model}/generate_stream", json=body).headers["x-span-id"]


def run(server, *arguments, **options):
    """What a command prints when it succeeds."""
    result = server.cli(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


def run_json(server, *arguments):
    return json.loads(run(server, *arguments, "--json"))


def clearspan(*arguments, env):
    """A command that is not given the shared server's address."""
    command = [CLEARSPAN, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)


@contextmanager
def watching(server, file, *arguments):
    """Runs a command that goes on until Ctrl-C. Yields a function that gives its whole lines."""
    command = [CLEARSPAN, *arguments, "--url", f"http://{server.address['http']}"]
    with file.open("w") as output:
        process = subprocess.Popen(command, env=server.env, stdout=output, stderr=output)
    try:
        yield lambda: file.read_text().split("\n")[:-1]
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        process.wait(TIMEOUT)
        assert "Traceback" not in file.read_text()
    finally:
        process.kill()
        process.wait()
