"""The JSON response of the routes that FastAPI serves."""

from typing import Any

import msgspec
from fastapi import Response


def json_response(document: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, media_type="application/json")
