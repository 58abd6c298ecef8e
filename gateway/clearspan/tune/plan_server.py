"""A private server that switches between plans, by reloading the models whose configs differ."""

import http.client
import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from typing import NamedTuple
from urllib.parse import quote

import psutil

from .. import wording
from ..detectors import procfs
from ..replay.errors import ReplayError
from ..replay.over_http import read_failure
from ..replay.private_server import PrivateServer
from ..replay.staging import StagedRepository
from ..repository.config.pbtxt.tokens import decode
from ..tracing.schema import Document
from .activity import ServerSample, model_totals
from .config_files import ConfigFile, with_knobs
from .knobs import KnobPlan, Knobs
from .pipeline import tunable_model
from .rig import OutOfTimeError, PlanRefusedError

_USABLE_MEMORY_SHARE = 0.8


class InstanceIds(NamedTuple):
    """Where an instance runs. Those that share weights have the same `pid`."""

    pid: int
    thread_id: int


InstancesByModel = dict[str, list[InstanceIds]]


class PlanServer:
    """Serves one plan at a time. A wait that would pass `deadline` raises OutOfTimeError."""

    def __init__(
        self,
        server: PrivateServer,
        staged: StagedRepository,
        files: dict[str, ConfigFile],
        deadline: float,
    ) -> None:
        self.server, self._staged, self._files, self.deadline = server, staged, files, deadline
        self.models = {name: tunable_model(self._config(name)) for name in files}
        self.original = KnobPlan.of({name: model.knobs for name, model in self.models.items()})
        # A model's knobs are None when it is not known what it runs with.
        self._loaded: dict[str, Knobs | None] = {n: m.knobs for n, m in self.models.items()}
        self.reload_secs = 0.0  # This is the longest that a switch has taken.

    def serve(self, plan: KnobPlan) -> None:
        """Switch to a plan. Raises PlanRefusedError."""
        changed = [name for name, knobs in self._loaded.items() if knobs != plan[name]]
        if not changed:
            return
        self._require_memory(plan, changed)
        began = time.monotonic()
        pool = ThreadPoolExecutor(len(changed))
        try:
            problems = list(pool.map(lambda name: self._reload(name, plan[name]), changed))
        finally:
            pool.shutdown(wait=False)  # After Ctrl-C, nothing should wait for a load.
        self.reload_secs = max(self.reload_secs, time.monotonic() - began)
        if any(problems):
            raise PlanRefusedError(next(filter(None, problems)))

    def restart(self) -> None:
        """Serve the present configs from new workers, which have seen no request."""
        self.distrust(self.models)
        self.serve(self.original)

    def distrust(self, names: Iterable[str]) -> None:
        """Have these models loaded anew at the next switch, since their workers may be stuck."""
        self._loaded |= {name: None for name in names if name in self._loaded}

    def workers(self) -> InstancesByModel:
        """List the instances of each model that is not an ensemble."""
        return {
            model["model"]: [
                InstanceIds(w["pid"], w["thread_id"]) for w in model["workers"] if w["pid"]
            ]
            for model in self.server.reader().get("models")["models"]
            if model["versions"] and model["engine"] != "ensemble"
        }

    def sample(self, workers: InstancesByModel) -> ServerSample:
        totals = model_totals(self._get("/v2/models/stats")["model_stats"])
        sample = ServerSample(time.monotonic(), totals)
        for name in workers.keys() & totals.keys():
            totals[name]["cpu_ns"] = round(procfs.cpu_secs(_pids(workers[name])) * 1e9)
            totals[name]["starved_ns"] = sum(
                procfs.run_queue_wait_ns(w.thread_id) for w in workers[name]
            )
        return sample

    def memory_bytes(self, workers: InstancesByModel) -> int:
        """Return the resident memory of the gateway, its workers and their children."""
        sessions = procfs.session_members(_pids(chain(*workers.values())))
        members = {pid for pids in sessions.values() for pid in pids}
        return procfs.resident_bytes({self.server.pid, *sessions, *members})

    def _require_memory(self, plan: KnobPlan, changed: list[str]) -> None:
        """Refuse a plan that could make the kernel kill something, such as the live server."""
        workers, needed = self.workers(), 0
        for name in changed:
            knobs = self._loaded[name] or self.models[name].knobs
            # The new workers all start before the old ones stop.
            pids = _pids(instances := workers.get(name, []))
            present, shares_weights = procfs.resident_bytes(pids), len(pids) < len(instances)
            needed += (
                present if shares_weights else present * plan[name].instances // knobs.instances
            )
        if needed > _USABLE_MEMORY_SHARE * psutil.virtual_memory().available:
            raise PlanRefusedError(
                f"loading it would take {wording.size(needed)}, which is not free"
            )

    def _reload(self, name: str, knobs: Knobs) -> str:
        """Load a model with these knobs, and return what went wrong, if anything."""
        file, model = self._files[name], self.models[name]
        text = decode(file.encode(with_knobs(file.text, model, knobs)))
        is_absent = file.data is None and not text
        self._staged.stage(name, None if is_absent else text.encode(errors="replace").decode())
        before, self._loaded[name] = self._loaded[name], None
        status, body = self._request("POST", f"/v2/repository/models/{name}/load")
        if status != http.client.OK:
            self._loaded[name] = before  # The old workers go on.
            return f"it does not load: {read_failure(status, body)[0]}"
        self._loaded[name] = tunable_model(self._config(name)).knobs
        return "" if self._loaded[name] == knobs else f"auto-complete overrides it in `{name}`"

    def _config(self, name: str) -> Document:
        return self._get(f"/v2/models/{name}/config")

    def _get(self, path: str) -> Document:
        status, body = self._request("GET", path)
        if status != http.client.OK:
            raise ReplayError(f"The private server refused {path}: {read_failure(status, body)[0]}")
        document: Document = json.loads(body)
        return document

    def _request(self, method: str, path: str) -> tuple[int, bytes]:
        timeout_secs = max(0.2, self.deadline - time.monotonic())
        connection = http.client.HTTPConnection(self.server.http_address, timeout=timeout_secs)
        try:
            with closing(connection):
                connection.request(method, quote(path))
                response = connection.getresponse()
                return response.status, response.read()
        except TimeoutError:
            raise OutOfTimeError from None
        except (OSError, http.client.HTTPException) as error:
            raise ReplayError(f"The private server stopped answering: {error}.") from None


def _pids(instances: Iterable[InstanceIds]) -> set[int]:
    return {instance.pid for instance in instances}
