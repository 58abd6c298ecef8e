"""The gRPC methods other than inference. Each is named as in Triton's service."""

from typing import Any

from ..management import Management, no_cuda_shared_memory

Fields = dict[str, Any]  # These are the fields of a response message.
_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}

# This gives each method's group, for --grpc-restricted-protocol.
APIS = {
    **dict.fromkeys(("ServerLive", "ServerReady", "ModelReady", "Check"), "health"),
    **dict.fromkeys(("ServerMetadata", "ModelMetadata"), "metadata"),
    "ModelConfig": "model-config",
    "ModelStatistics": "statistics",
    **{f"Repository{verb}": "model-repository" for verb in ("Index", "ModelLoad", "ModelUnload")},
    **{
        f"{kind}SharedMemory{verb}": "shared-memory"
        for kind in ("System", "Cuda")
        for verb in ("Status", "Register", "Unregister")
    },
    "TraceSetting": "trace",
    "LogSettings": "logging",
}
PROBES = ("ServerLive", "ServerReady", "Check")  # These need no API key.
# Clients poll the other methods, so only a failure of one of these is recorded as a finding.
_RECORDED = {
    *("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"),
    *("SystemSharedMemoryRegister", "CudaSharedMemoryRegister", "LogSettings"),
}


def is_failure_recorded(method: str, request: Any) -> bool:
    """Say whether a call is more than a question. TraceSetting with no settings only reads."""
    return bool(request.settings) if method == "TraceSetting" else method in _RECORDED


class ManagementMethods:
    """Answers each method. A request is what `fields.read_fields` returns."""

    def __init__(self, api: Management) -> None:
        self._api = api

    async def ServerLive(self, request: Any) -> Fields:
        return {"live": True}

    async def ServerReady(self, request: Any) -> Fields:
        return {"ready": self._api.is_ready()}

    async def Check(self, request: Any) -> Fields:
        """Answer gRPC's standard health service."""
        return {"status": "SERVING" if self._api.is_ready() else "NOT_SERVING"}

    async def ModelReady(self, request: Any) -> Fields:
        if request.cold_is_ready and self._api.would_load_on_demand(request.name):
            return {"ready": True}
        return {"ready": await self._api.is_model_ready(request.name, request.version)}

    async def ServerMetadata(self, request: Any) -> Fields:
        return self._api.server_metadata()

    async def ModelMetadata(self, request: Any) -> Fields:
        await self._api.load_on_demand(request.name)
        return self._api.model_metadata(request.name, request.version)

    async def ModelConfig(self, request: Any) -> Fields:
        await self._api.load_on_demand(request.name)
        return {"config": self._api.registry.find(request.name, request.version).config}

    async def ModelStatistics(self, request: Any) -> Fields:
        return self._api.model_statistics(request.name, request.version)

    async def RepositoryIndex(self, request: Any) -> Fields:
        return {"models": await self._api.repository_index(ready_only=request.ready)}

    async def RepositoryModelLoad(self, request: Any) -> Fields:
        await self._api.load_model(request.model_name, request.parameters)
        return {}

    async def RepositoryModelUnload(self, request: Any) -> Fields:
        dependents = request.parameters.get("unload_dependents") is True
        await self._api.repository.unload(request.model_name, dependents)
        return {}

    async def SystemSharedMemoryStatus(self, request: Any) -> Fields:
        regions = self._api.regions.status(request.name)
        return {"regions": {region["name"]: region for region in regions}}

    async def SystemSharedMemoryRegister(self, request: Any) -> Fields:
        self._api.regions.register(request.name, request.key, request.offset, request.byte_size)
        return {}

    async def SystemSharedMemoryUnregister(self, request: Any) -> Fields:
        self._api.regions.unregister(request.name)
        return {}

    async def CudaSharedMemoryStatus(self, request: Any) -> Fields:
        if request.name:
            raise no_cuda_shared_memory()
        return {}

    async def CudaSharedMemoryRegister(self, request: Any) -> Fields:
        raise no_cuda_shared_memory()

    async def CudaSharedMemoryUnregister(self, request: Any) -> Fields:
        return {}

    async def TraceSetting(self, request: Any) -> Fields:
        changes: Fields = {}
        for key, values in request.settings.items():
            changes[key] = (values if key == "trace_level" else values[0]) if values else None
        settings = self._api.update_trace_settings(request.model_name, changes)
        return {
            "settings": {
                key: {"value": value if isinstance(value, list) else [value]}
                for key, value in settings.items()
            }
        }

    async def LogSettings(self, request: Any) -> Fields:
        settings = self._api.log_settings.update(request.settings)
        return {"settings": {key: {_LOG_FIELDS[type(v)]: v} for key, v in settings.items()}}
