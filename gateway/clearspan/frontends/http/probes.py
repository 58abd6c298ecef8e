"""The health checks of the metrics port.

The kubelet has no client certificate, so it cannot ask an HTTP port that has mutual TLS. The
metrics port is always plain. These paths are not KServe's, so that a client at the wrong port is
still told so.
"""

from fastapi import APIRouter, Response

from ..management import Management


def probe_routes(api: Management) -> APIRouter:
    router = APIRouter()

    @router.get("/livez")
    async def live() -> Response:
        return Response()

    @router.get("/readyz")
    async def ready() -> Response:
        return Response(status_code=200 if api.is_ready() else 503)

    return router
