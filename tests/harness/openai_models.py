"""Python models that take the OpenAI API's requests whole, as a vLLM model does."""

from clearspan_engines.protocol import llm

from .repository import DECOUPLED, inp, out, python_model

# It sends the `pieces` that a JSON request lists, and waits at its `gate` after each. To a form it
# answers with the route and the content type that it was given.
_SCRIPTED = """
import json
import support

class TritonPythonModel:
    def execute(self, requests):
        given = {tensor.name(): tensor.as_numpy()[0] for tensor in requests[0].inputs()}
        if "openai_content_type" in given:
            facts = (given["openai_route"].decode(), given["openai_content_type"].decode())
            body = {"type": "text/plain", "pieces": ["|".join(facts)]}
        else:
            body = json.loads(given["openai_request"])
        sender, parameters = requests[0].get_response_sender(), {"content_type": body["type"]}
        for piece in body["pieces"]:
            tensor = pb_utils.Tensor("openai_response", np.array([piece], dtype=object))
            sender.send(pb_utils.InferenceResponse([tensor], parameters=parameters))
            if "gate" in body:
                support.wait_at(body["gate"])
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def llm_config(keep=lambda tensor: True):
    """The config of a decoupled model with those of vLLM's tensors that `keep` accepts."""
    config = DECOUPLED
    for declare, tensors, extra in ((inp, llm.INPUTS, "optional: true"), (out, llm.OUTPUTS, "")):
        for tensor, (datatype, size) in tensors.items():
            if keep(tensor):
                config += declare(tensor, datatype.replace("BYTES", "STRING"), [size], extra)
    return config


def whole_request_model(name, source=_SCRIPTED):
    return python_model(name, llm_config(), source)
