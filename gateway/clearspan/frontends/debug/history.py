"""The debug API's routes for statistics and diagnoses, which are read from the history."""

from fastapi import APIRouter

from ...storage.trace_store import TraceStore
from ..offload import Offloader
from .access import DebugAccess, guarded_router


def history_routes(access: DebugAccess, store: TraceStore, offloader: Offloader) -> APIRouter:
    return guarded_router(access)
