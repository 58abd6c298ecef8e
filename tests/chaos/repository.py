"""One model of each kind. IN is one row: the request's number, a count, a delay in ms, padding."""

from harness import DECOUPLED, NUMBERS, ensemble, python_model, step

TENSORS = "max_batch_size: 8\n" + NUMBERS
COMMON = """
import asyncio, threading, time

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def row(request):
    return pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()[0]

def reply(values):
    if values[0] < 0:
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"rejected <{-values[0]}>"))
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array([values], np.int32))])
"""
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(max(row(request)[2] for request in requests) / 1000)
        return [reply(row(request)) for request in requests]
"""
THREADS = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.send, args=(request,)).start()

    def send(self, request):
        sender, (number, count, delay, *_) = request.get_response_sender(), row(request)[:3]
        for index in range(count):
            if not sender.is_cancelled():
                sender.send(reply([number, index, 0]))
                time.sleep(delay / 1000)
        sender.send(flags=FINAL)
"""
LOOP = """
class TritonPythonModel:
    async def execute(self, requests):
        for request in requests:
            sender, (number, count, delay, *_) = request.get_response_sender(), row(request)[:3]
            for index in range(count):
                sender.send(reply([number, index, 0]))
                await asyncio.sleep(delay / 1000)
            sender.send(flags=FINAL)
"""
RELAY = """
class TritonPythonModel:
    async def execute(self, requests):
        calls = [
            pb_utils.InferenceRequest(
                model_name="batched", inputs=request.inputs(), requested_output_names=["OUT"]
            )
            for request in requests
        ]
        return [
            pb_utils.InferenceResponse(error=answer.error())
            if answer.has_error()
            else pb_utils.InferenceResponse(answer.output_tensors())
            for answer in await asyncio.gather(*(call.async_exec() for call in calls))
        ]
"""
COUNTER = """
class TritonPythonModel:
    seen = {}

    def execute(self, requests):
        return [self.count(request) for request in requests]

    def count(self, request):
        key = request.correlation_id()
        index = self.seen.pop(key, 0)
        if not request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self.seen[key] = index + 1
        return reply([key, index, 0])
"""
BATCHING = "dynamic_batching { max_queue_delay_microseconds: 500 }\n"
RAGGED = TENSORS.replace("dims: [-1] ", "dims: [-1] allow_ragged_batch: true", 1)
SEQUENCES = (
    "sequence_batching { max_sequence_idle_microseconds: 5000000 "
    "oldest { max_candidate_sequences: 64 } }"
)
ENGINES = [
    python_model("plain", TENSORS, COMMON + ECHO),
    python_model("batched", RAGGED + BATCHING + "instance_group { count: 2 }", COMMON + ECHO),
    python_model("relay", RAGGED + BATCHING, COMMON + RELAY),
    python_model("threads", TENSORS + DECOUPLED, COMMON + THREADS),
    python_model("loop", TENSORS + DECOUPLED, COMMON + LOOP),
    python_model("counter", TENSORS + SEQUENCES, COMMON + COUNTER),
]
MODELS = ENGINES + [
    ensemble(
        name,
        TENSORS,
        step(first, {"IN": "IN"}, {"OUT": "between"}),
        step("batched", {"IN": "between"}, {"OUT": "OUT"}),
    )
    for name, first in (("pair", "plain"), ("pipeline", "threads"))
]
UNARY = ("plain", "batched", "relay", "pair")
STREAMING = ("threads", "loop", "pipeline")
