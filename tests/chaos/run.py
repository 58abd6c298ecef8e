"""The seed fixes each request and each fault, but not how they interleave."""

import asyncio
import random
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from harness import TIMEOUT, Server, wait_until
from harness.server import is_frontend

from .clients import Grpc, Http
from .repository import ENGINES, MODELS, STREAMING, UNARY

CLIENTS = 24
LARGE_ELEMENTS = 40_000  # enough to go through shared memory
MAX_GROWTH_MIB = 32
MAX_WORKER_DESCRIPTORS = 16  # 10, and 3 more for an event loop
# What a kill or a reload may do to a request. Any other error is a failure.
EXPECTED = re.compile(r"was killed by SIGKILL|has no worker|^sequence \d+ of model `counter`")


class Chaos:
    def __init__(self, server, requests, seed, requests_per_fault):
        self.server, self.requests, self.seed = server, requests, seed
        self.requests_per_fault = requests_per_fault
        self.gateway = psutil.Process(server.process.pid)
        self.counts, self.failures = Counter(), []
        self.sent = 0
        self.warm_mib = 0

    def complain(self, kind, detail):
        self.counts[kind] += 1
        self.failures.append(f"{kind}: {detail}")

    async def run(self):
        self.grpc = Grpc(self.server.address["grpc"], self.complain)
        await asyncio.gather(self.cause_faults(), *(self.client() for _ in range(CLIENTS)))
        await asyncio.wait_for(self.grpc.close(), TIMEOUT)

    def workers(self):
        """The gateway's children, except for front ends, whose death may drop connections."""
        children = self.gateway.children()
        return [child for child in children if not is_frontend(child)]

    def goes_on(self):
        return self.sent < self.requests and len(self.failures) < 20

    async def client(self):
        http = Http(self.server.ports["http"])
        while self.goes_on():
            self.sent += 1
            number = self.sent
            dice = random.Random(f"{self.seed} {number}")
            if (roll := dice.random()) < 0.02:
                await http.send(f"/v2/models/{dice.choice(UNARY)}/infer", b"{", missing=9)
                await asyncio.sleep(dice.random() / 200)
                http.close()
                self.counts["left half sent"] += 1
            elif roll < 0.06:
                await self.sequence(http, dice, number)
            else:
                await self.request(http, dice, number)
        http.close()

    async def request(self, http, dice, number):
        is_stream, is_rejected = dice.random() < 0.3, dice.random() < 0.03
        count, delay_ms = dice.randint(1, 5), dice.choice([0] * 15 + [3])
        is_large = not is_stream and dice.random() < 0.02
        row = np.full(LARGE_ELEMENTS if is_large else 3, number, np.int32)
        row[:3] = -number if is_rejected else number, count, delay_ms
        if is_stream:
            model, expected = dice.choice(STREAMING), [[number, n, 0] for n in range(count)]
            ways = (http.generate_stream, self.grpc.own_stream, self.grpc.shared_stream)
        else:
            model, expected = dice.choice(UNARY), [row.tolist()]
            ways = (http.infer, self.grpc.infer, self.grpc.shared_stream)
        send = dice.choice(ways)
        gives_up = send != self.grpc.shared_stream and dice.random() < 0.15
        patience = dice.random() / 50 if gives_up else None
        answer = send(model, row, {})
        await self.judge(
            f"{number} to {model}", answer, None if is_rejected else expected, patience
        )

    async def sequence(self, http, dice, number):
        for index in range(3):
            flags = {"sequence_start": index == 0, "sequence_end": index == 2}
            send = dice.choice((http.infer, self.grpc.infer, self.grpc.shared_stream))
            answer = send("counter", np.zeros(3, np.int32), {"sequence_id": number, **flags})
            if not await self.judge(f"{number} to counter", answer, [[number, index, 0]], None):
                return

    async def judge(self, name, answer, expected, patience):
        """With nothing `expected`, the model must reject this very request."""
        try:
            rows, error = await asyncio.wait_for(answer, patience or 2 * TIMEOUT)
        except TimeoutError:
            if patience:
                self.counts["cancelled"] += 1
            else:
                self.complain("lost", name)
            return False
        except Exception as problem:
            self.complain("dropped", f"{name}: {problem!r}")
            return False
        if rows != (expected or [])[: len(rows)] or (not error and rows != expected):
            self.complain("wrong", f"{name}: {str(rows)[:200]}")
        elif not error:
            self.counts["right"] += 1
        elif expected is None and f"rejected <{name.split()[0]}>" in error:
            self.counts["rejected by its model"] += 1
        elif EXPECTED.search(error):
            self.counts["failed by a fault"] += 1
        else:
            self.complain("unexpected error", f"{name}: {error}")
        return not error

    async def cause_faults(self):
        dice = random.Random(self.seed)
        due, reloads = 0, []
        while self.goes_on():
            await asyncio.sleep(0.02)
            if not self.warm_mib and self.sent > self.requests // 4:
                self.warm_mib = self.gateway.memory_info().rss / 2**20
            if self.sent < due:
                continue
            due += dice.randint(1, 2 * self.requests_per_fault)
            if dice.random() < 0.3:
                reloads.append(asyncio.create_task(self.reload(dice.choice(ENGINES).name)))
            else:
                workers, place = self.workers(), dice.random()
                with suppress(psutil.NoSuchProcess, IndexError):
                    workers[int(place * len(workers))].kill()
                    self.counts["kills"] += 1
        await asyncio.gather(*reloads)

    async def reload(self, model):
        with Path(self.server.repository, model, "1/model.py").open("a") as source:
            source.write("# changed\n")
        http = Http(self.server.ports["http"])
        status, _, body = await http.post(f"/v2/repository/models/{model}/load", b"")
        http.close()
        if status == 200 or b"SIGKILL" in body:
            self.counts["reloads"] += 1
        else:
            self.complain("unexpected error", f"reload of {model}: {body}")

    def leftovers(self):
        """What must be the same at rest before and after."""
        server, descriptors = self.server, Path(f"/proc/{self.gateway.pid}/fd")
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            links = [str(link.readlink()) for link in descriptors.iterdir()]
            return {
                "ready": server.http.get("/v2/health/ready").status_code == 200,
                "running traces": server.debug("traces", status="running", limit=3)["traces"],
                "open futures": server.metric("clearspan_open_futures") or 0,
                "charged bytes": server.metric("clearspan_inflight_bytes"),
                "queued": server.metric("nv_inference_pending_request_count"),
                "workers": len(self.workers()),
                "leaking workers": sum(
                    child.num_fds() > MAX_WORKER_DESCRIPTORS for child in self.workers()
                ),
                # The trace store's files come and go.
                "descriptors": Counter(re.findall(r"socket|pipe|memfd", " ".join(links))),
            }
        return None


def run(directory, requests, seed, requests_per_fault=500):
    """Returns the counts, and the failures."""
    with Server(directory, MODELS, ["--model-control-mode=explicit", "--load-model=*"]) as server:
        chaos = Chaos(server, requests, seed, requests_per_fault)
        # The first whole count opens connections of its own, which the baseline must include.
        wait_until(chaos.leftovers, "no file closes while the descriptors are listed")
        time.sleep(1)
        before = wait_until(chaos.leftovers, "no file closes while the descriptors are listed")
        asyncio.run(chaos.run())
        try:
            wait_until(lambda: chaos.leftovers() == before, "nothing is left over")
        except AssertionError:
            chaos.complain("left over", f"{chaos.leftovers()}, and before {before}")
        growth_mib = chaos.gateway.memory_info().rss / 2**20 - chaos.warm_mib
        chaos.counts["MiB grown after the first quarter"] = round(growth_mib)
        if growth_mib > MAX_GROWTH_MIB:
            chaos.complain("left over", f"the gateway grew by {growth_mib:.0f} MiB")
        for finding in server.findings("internal_error"):
            chaos.complain("bug", f"{finding['message']} at {finding['context']}")
    if stray := [line for line in server.log().splitlines() if not line.startswith("{")]:
        chaos.complain("log", f"{len(stray)} lines are not JSON, the last: {stray[-1]}")
    if server.process.returncode:
        chaos.complain("exit", f"status {server.process.returncode}")
    return chaos.counts, chaos.failures
