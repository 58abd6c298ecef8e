"""What the management endpoints answer, in the JSON form that both protocols are made from."""

from functools import partial
from importlib.metadata import version as package_version

from clearspan_engines.findings.catalogue.requests import FEATURE_UNAVAILABLE, REQUEST_TOO_LARGE
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.signature import TensorSpec

from ..repository.uploads import FILE_PREFIX
from ..tracing.schema import Document
from ..transport.refusals import malformed
from .gateway import Gateway
from .inference import check_value_count
from .json_codec.structure import count_values
from .offload import compute

# The offloader's lane for large management requests, apart from those of every model.
MANAGEMENT_LANE = "management"
_MAX_CONFIG_CHARS = 16 << 20
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "logging",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
    "system_shared_memory",
    "trace",
]


def server_metadata(gateway: Gateway) -> Document:
    version = package_version("clearspan")
    return {"name": gateway.settings.id, "version": version, "extensions": _EXTENSIONS}


def model_metadata(gateway: Gateway, name: str, version: str) -> Document:
    model = gateway.repository.find(name, version)
    shown = [model] if version else gateway.repository.entries[name].versions()
    return {
        "name": name,
        "versions": [each.version for each in shown],
        "platform": model.config.platform or model.config.backend,
        "inputs": [_tensor_metadata(spec) for spec in model.signature.inputs.values()],
        "outputs": [_tensor_metadata(spec) for spec in model.signature.outputs.values()],
    }


def _tensor_metadata(spec: TensorSpec) -> Document:
    return {"name": spec.name, "datatype": spec.datatype, "shape": list(spec.shape)}


def model_statistics(gateway: Gateway, name: str, version: str) -> Document:
    """With no name, of all models; with no version, of all its versions."""
    repository = gateway.repository
    models = list(repository.models())
    if name:
        found = repository.find(name, version)
        models = [found] if version else repository.entries[name].versions()
    return {"model_stats": [m.statistics.document(m.name, m.version) for m in models]}


def repository_index(gateway: Gateway, *, ready_only: bool) -> list[Document]:
    # In the other modes, the models are those that the start or the last poll found.
    if gateway.settings.model_control_mode == "explicit":
        gateway.repository.rescan()
    rows = gateway.repository.index(lambda failure: gateway.errors.visible(failure).message)
    return [row for row in rows if not ready_only or row.get("state") == "READY"]


async def load_model(gateway: Gateway, name: str, parameters: Document) -> None:
    config = parameters.get("config", "")
    files = {key: value for key, value in parameters.items() if key != "config"}
    if not isinstance(config, str):
        raise malformed("the `config` parameter is not a string", "give it JSON, as a string")
    for key, value in files.items():
        if not key.startswith(FILE_PREFIX) or not isinstance(value, bytes):
            message = f"a load request has no parameter `{key[:200]}` of that type"
            raise malformed(message, "it takes `config`, and `file:PATH` with a file's bytes")
    await gateway.offloader.run(MANAGEMENT_LANE, partial(_check_config_size, config))
    await gateway.repository.load(name, config, files)


def _check_config_size(config: str) -> None:
    """The repository parses a config whole, in the gateway's own process. Raises Fault."""
    if len(config) > _MAX_CONFIG_CHARS:
        message = f"the `config` parameter is longer than {_MAX_CONFIG_CHARS} characters"
        hint = "send bulk data as a `file:PATH` parameter"
        raise Fault(REQUEST_TOO_LARGE(message, hint, limit=_MAX_CONFIG_CHARS))
    check_value_count(compute(len(config), count_values, config.encode()))


def trace_settings(gateway: Gateway, model: str, changes: Document) -> Document:
    if model:
        gateway.repository.find(model, "")
    return gateway.trace_settings.update(model, changes)


def no_cuda_shared_memory() -> Fault:
    message = "clearspan has no CUDA shared memory"
    return Fault(FEATURE_UNAVAILABLE(message, "use system shared memory, or binary tensors"))
