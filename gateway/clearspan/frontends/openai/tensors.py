"""Makes a vLLM model's inputs. The API can call any model that has them, even an ensemble."""

from collections.abc import Mapping

from clearspan_engines.findings.catalogue.llms import OPTION_UNSUPPORTED
from clearspan_engines.findings.finding import Fault, name_list
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor, pack_elements

from ...repository.aliases import is_language_model

# The plainest completion needs these.
_COMPLETION_TENSORS = (
    "text_input", "sampling_parameters", "stream", "exclude_input_in_output",
    "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens", "text_output",
)  # fmt: skip


def takes_whole_requests(signature: Signature) -> bool:
    """Say whether a model reads the OpenAI API's bodies itself, as a vLLM model does."""
    return "openai_request" in signature.inputs and "openai_response" in signature.outputs


def check_served(signature: Signature) -> None:
    if not is_language_model(signature):
        declared = {*signature.inputs, *signature.outputs}
        missing = [name for name in _COMPLETION_TENSORS if name not in declared]
        raise _lacks(signature, f"these tensors of a vLLM model: {name_list(missing)}")


def input_tensors(signature: Signature, values: Mapping[str, bool | bytes]) -> list[Tensor]:
    """Make a tensor of each value. Raises Fault if the model lacks one of those inputs."""
    check_served(signature)
    if missing := [name for name in values if name not in signature.inputs]:
        raise _lacks(signature, f"the inputs that this request needs: {name_list(missing)}")
    shape = (1, 1) if signature.max_batch_size else (1,)
    return [
        Tensor(name, "BOOL", shape, bytes([value]))
        if isinstance(value, bool)
        else Tensor(name, "BYTES", shape, pack_elements([value]))
        for name, value in values.items()
    ]


def route_unsupported(signature: Signature, path: str) -> Fault:
    return Fault(
        OPTION_UNSUPPORTED(
            f"model `{signature.model}` cannot serve {path}, as it does not run on vLLM",
            'name a model with `backend: "vllm"`; others serve completions, chats and embeddings',
            model=signature.model,
            parameter="model",
        )
    )


def _lacks(signature: Signature, what: str) -> Fault:
    return Fault(
        OPTION_UNSUPPORTED(
            f"model `{signature.model}` cannot serve the OpenAI API, as it lacks {what}",
            f"call it at /v2/models/{signature.model}/infer, or name one that GET /v1/models lists",
            model=signature.model,
            parameter="model",
        )
    )
