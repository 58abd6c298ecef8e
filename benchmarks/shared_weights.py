"""The memory of four MiniLM instances over one's, at most 1.3, and what sharing does to the rate.

Memory is the PSS of the workers alone, since counting the gateway would flatter the ratio. It is
taken after load, so it includes what each instance's runs need. Each server is measured while no
other runs, because PSS divides a library's pages among all the processes that map it.
Run examples/embeddings/download.py first.
"""

import argparse
import json
import shutil
import sys
from contextlib import ExitStack

import numpy as np
import psutil
from loads import (
    MINILM_WEIGHTS,
    Workload,
    in_turns,
    measure,
    processes,
    require_minilm,
    serving,
    timing_options,
)

from harness import inp, json_tensor, out
from harness.saved_models import SavedModel

TARGET = 1.3
TOKENS = np.arange(1000, 1032)[None]
INPUTS = {
    "input_ids": TOKENS,
    "attention_mask": np.ones_like(TOKENS),
    "token_type_ids": np.zeros_like(TOKENS),
}
# Each has its instance count and its flags. The last is what the others' rates are compared with.
SETUPS = {
    "one instance": (1, []),
    "four, by default": (4, []),
    "four, each a process": (4, ["--share-weights=never"]),
}


class Tokens(Workload):
    first_answer = None

    def http_request(self):
        tensors = [json_tensor(name, array) for name, array in INPUTS.items()]
        return json.dumps(
            {"inputs": tensors, "parameters": {"binary_data_output": True}}
        ).encode(), {}

    def check(self, server):
        reply = server.http.post(self.path(), content=self.http_request()[0]).raise_for_status()
        answer = np.frombuffer(reply.content[-TOKENS.size * 384 * 4 :], np.float32)
        if Tokens.first_answer is None:
            Tokens.first_answer = answer
        np.testing.assert_allclose(answer, Tokens.first_answer, atol=1e-4)


def serving_minilm(count, flags):
    config = 'backend: "onnxruntime" max_batch_size: 1\n'
    config += "".join(inp(name, "INT64", [-1]) for name in INPUTS)
    config += out("last_hidden_state", "FP32", [-1, 384])
    config += f"instance_group {{ kind: KIND_CPU count: {count} }}"
    model = SavedModel("minilm", config, lambda folder: shutil.copy(MINILM_WEIGHTS, folder))
    return serving(models=None, written=[model], flags=flags)


def pss_mib(members):
    return sum(process.memory_full_info().pss for process in members) / 2**20


def memory_after_load(work, setup):
    """Return the PSS of the workers, and of the whole server."""
    with serving_minilm(*setup) as server:
        measure(work, server, 3)
        (model,) = server.debug("models")["models"]
        pids = {worker["pid"] for worker in model["workers"]}
        return pss_mib(map(psutil.Process, pids)), pss_mib(processes(server))


def main():
    arguments = timing_options(argparse.ArgumentParser(description=__doc__), rounds=5, seconds=2)
    require_minilm()
    busy, alone = (Tokens("minilm", "json", "minilm", clients=count) for count in (16, 1))
    memory = {name: memory_after_load(busy, setup) for name, setup in SETUPS.items()}
    for name, (workers, whole) in memory.items():
        print(f"{name:22} PSS of the workers {workers:4.0f} MiB, of the server {whole:4.0f} MiB")
    one, shared, apart = (workers for workers, _ in memory.values())
    print(
        f"Memory of four MiniLM instances, over one's: {shared / one:.2f} (target {TARGET}); "
        f"each a process: {apart / one:.2f}",
        flush=True,
    )
    with ExitStack() as stack:
        servers = [stack.enter_context(serving_minilm(*setup)) for setup in SETUPS.values()]
        for work in (busy, alone):
            results = in_turns([(work, server) for server in servers], arguments)
            for name, result in zip(SETUPS, results, strict=True):
                print(
                    f"{work.clients:2} clients, {name:22} {result.rate:4.0f}/s "
                    f"(ratio {result.rate_ratio:.2f}), CPU {result.micros / 1000:.1f} ms each "
                    f"(ratio {result.cpu_ratio:.2f})",
                    flush=True,
                )
    return int(shared / one > TARGET)


if __name__ == "__main__":
    sys.exit(main())
