"""Models for the servers behind a gateway, and the remote models that point at them."""

from .repository import DECOUPLED, NUMBERS, Model, param, python_model

EACH = python_model(
    "each",
    NUMBERS + DECOUPLED,
    """
    import support

    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            sender, gate = request.get_response_sender(), support.parameters(request).get("gate")
            for value in request.inputs()[0].as_numpy():
                if value < 0:
                    error = pb_utils.InferenceResponse(error=pb_utils.TritonError("negative"))
                    return sender.send(error, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value[None])]))
            if gate:
                support.wait_at(gate, sender.is_cancelled)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)


def remote(name, endpoints, config="", **parameters):
    """`endpoints` are servers, or the text of their gRPC addresses."""
    addresses = ", ".join(e if isinstance(e, str) else e.address["grpc"] for e in endpoints)
    given = "".join(param(*pair) for pair in ({"endpoint": addresses} | parameters).items())
    return Model(name, None, f'backend: "remote"\n{given}{config}', versions=(), verbatim=True)


def model_spans(trace):
    return [span for span in trace["spans"] if "clearspan.model" in span["attributes"]]
