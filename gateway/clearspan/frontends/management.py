"""The management operations, which both protocols share. Results are in their JSON form."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version as package_version

from clearspan_engines.findings.catalogue.requests import FEATURE_UNAVAILABLE, REQUEST_TOO_LARGE
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.signature import TensorSpec

from ..repository.manager import Repository
from ..repository.registry import Registry
from ..repository.uploads import FILE_PREFIX
from ..settings import Settings
from ..tracing.schema import Document
from ..transport.refusals import malformed
from .errors import ErrorFormat
from .inference import check_value_count
from .json_codec.structure import count_values
from .offload import Offloader, compute
from .runtime_settings import LogSettings, TraceSettings
from .server_state import ServerState
from .shared_memory import SharedMemoryRegions

# Large management requests have an offload queue of their own, apart from every model's.
MANAGEMENT_QUEUE = "management"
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


@dataclass(frozen=True)
class Management:
    """Everything in KServe's API and Triton's extensions that is not inference."""

    settings: Settings
    state: ServerState
    repository: Repository
    registry: Registry
    regions: SharedMemoryRegions
    trace_settings: TraceSettings
    log_settings: LogSettings
    errors: ErrorFormat
    offloader: Offloader

    def is_ready(self) -> bool:
        if not self.state.has_started or self.state.is_draining:
            return False
        return not self.settings.strict_readiness or self.registry.all_are_up()

    async def is_model_ready(self, name: str, version: str) -> bool:
        return not self.state.is_starting() and await self.registry.is_model_ready(name, version)

    def server_metadata(self) -> Document:
        version = package_version("clearspan")
        return {"name": self.settings.id, "version": version, "extensions": _EXTENSIONS}

    async def load_on_demand(self, name: str) -> None:
        """Load a model if that is done on demand, because its code may complete its config."""
        if on_demand := self.repository.on_demand:
            await on_demand.ensure_loaded(name)

    def would_load_on_demand(self, name: str) -> bool:
        on_demand = self.repository.on_demand
        return on_demand is not None and not self.state.is_starting() and on_demand.would_load(name)

    def model_metadata(self, name: str, version: str) -> Document:
        model = self.registry.find(name, version)
        shown = [model] if version else self.registry.entries[name].versions()
        return {
            "name": name,
            "versions": [each.version for each in shown],
            "platform": model.config.platform or model.config.backend,
            "inputs": [_tensor_metadata(spec) for spec in model.signature.inputs.values()],
            "outputs": [_tensor_metadata(spec) for spec in model.signature.outputs.values()],
        }

    def model_statistics(self, name: str, version: str) -> Document:
        """Report on one version, on all versions if it is empty, or on all models."""
        registry = self.registry
        models = list(registry.models())
        if name:
            found = registry.find(name, version)
            models = [found] if version else registry.entries[name].versions()
        return {"model_stats": [m.statistics.document(m.name, m.version) for m in models]}

    async def repository_index(self, *, ready_only: bool) -> list[Document]:
        # In the other modes, the models are those that the start or the last poll found.
        if self.settings.loads_when_asked:
            await self.repository.rescan()
        rows = self.registry.index(lambda failure: self.errors.visible(failure).message)
        return [row for row in rows if not ready_only or row.get("state") == "READY"]

    async def load_model(self, name: str, parameters: Document) -> None:
        """Load a model, with the `config` and `file:` parameters if there are any. Raises Fault."""
        config = parameters.get("config", "")
        files = {key: value for key, value in parameters.items() if key != "config"}
        if not isinstance(config, str):
            raise malformed("the `config` parameter is not a string", "give it JSON, as a string")
        for key, value in files.items():
            if not key.startswith(FILE_PREFIX) or not isinstance(value, bytes):
                message = f"a load request has no parameter `{key[:200]}` of that type"
                raise malformed(message, "it takes `config`, and `file:PATH` with a file's bytes")
        await self.offloader.run(MANAGEMENT_QUEUE, partial(_check_config_size, config))
        await self.repository.load(name, config, files)

    def update_trace_settings(self, model: str, changes: Document) -> Document:
        if model:
            self.registry.find(model, "")
        return self.trace_settings.update(model, changes)


def _tensor_metadata(spec: TensorSpec) -> Document:
    return {"name": spec.name, "datatype": spec.datatype, "shape": list(spec.shape)}


def _check_config_size(config: str) -> None:
    """Raise a Fault if a config is too large to be parsed in the gateway's own process."""
    if len(config) > _MAX_CONFIG_CHARS:
        message = f"the `config` parameter is longer than {_MAX_CONFIG_CHARS} characters"
        hint = "send bulk data as a `file:PATH` parameter"
        raise Fault(REQUEST_TOO_LARGE(message, hint, limit=_MAX_CONFIG_CHARS))
    check_value_count(compute(len(config), count_values, config.encode()))


def no_cuda_shared_memory() -> Fault:
    message = "clearspan has no CUDA shared memory"
    return Fault(FEATURE_UNAVAILABLE(message, "use system shared memory, or binary tensors"))
