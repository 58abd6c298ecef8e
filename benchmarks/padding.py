"""MiniLM with sentences of mixed lengths and 32 clients, with and without CLEARSPAN_PAD.

Both sides are the embeddings example. Every embedding is compared with the one that its sentence
got when it ran alone. Run examples/embeddings/download.py first.
"""

import argparse
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from loads import EMBEDDINGS_EXAMPLE, HERE, cpu_seconds, require_minilm, serving, timing_options

from harness import grpc_request, strings

CLIENTS = 32
TARGET_MEAN_BATCH = 4
MAX_DIFFERENCE = 1e-5
OWN_SHARE = "clearspan.execute.padding_share"


@dataclass
class Side:
    """One server's totals over all rounds."""

    name: str
    batches: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    difference: float = 0
    latencies: list = field(default_factory=list)

    @property
    def mean_batch(self):
        return len(self.latencies) / self.batches

    def __str__(self):
        count, (p50, p99) = len(self.latencies), np.percentile(self.latencies, [50, 99]) * 1000
        return (
            f"{self.name:9} mean batch {self.mean_batch:4.1f}, {count / self.seconds:4.0f}/s, "
            f"{self.cpu_seconds / count * 1000:4.1f} ms of CPU each, p50 {p50:.0f} ms, "
            f"p99 {p99:.0f} ms, largest difference {self.difference:.1e}"
        )


def sentences(count=256):
    """Make requests with a long tail of lengths: the median is 25 words, and the most 200."""
    rng = np.random.default_rng(0)
    words = re.findall(r"[a-z]+", (HERE.parent / "CONTRIBUTING.md").read_text())
    lengths = np.clip(rng.lognormal(np.log(25), 0.8, count), 2, 200).astype(int)
    texts = (" ".join(rng.choice(words, length)).encode() for length in lengths)
    return [grpc_request("embeddings", {"TEXT": strings([[text]])}) for text in texts]


def embed(server, request):
    reply = server.stub.ModelInfer(request, timeout=60)
    return np.frombuffer(reply.raw_output_contents[0], np.float32)


def run_round(side, server, requests, expected, seconds):
    def client(seed):
        rng, worst = np.random.default_rng(seed), 0
        while (sent := time.monotonic()) < started + seconds:
            index = rng.integers(len(requests))
            embedding = embed(server, requests[index])
            side.latencies.append(time.monotonic() - sent)
            worst = np.maximum(worst, np.abs(embedding - expected[index]).max())
        return worst

    batches, cpu = server.statistics("minilm")["execution_count"], cpu_seconds(server)
    seeds, started = [(len(side.latencies), n) for n in range(CLIENTS)], time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        side.difference = np.max([side.difference, *pool.map(client, seeds)])
    side.seconds += time.monotonic() - started
    side.cpu_seconds += cpu_seconds(server) - cpu
    side.batches += server.statistics("minilm")["execution_count"] - batches


def padding_share(server):
    """Return the share of padding in the batches of the latest requests, as traces give it."""
    sent = added = 0
    for summary in server.debug("traces", model="embeddings", limit=200)["traces"]:
        if summary["kind"] != "grpc":
            continue
        spans = [span["attributes"] for span in server.trace(summary["span_id"])["spans"]]
        (step,) = (span for span in spans if span.get("clearspan.model") == "minilm")
        (share,) = (span[OWN_SHARE] for span in spans if OWN_SHARE in span)
        tokens = step["clearspan.inputs"][0]["shape"][1]
        sent, added = sent + tokens, added + tokens * share / (1 - share)
    return added / (sent + added)


def without_padding(folder):
    models = shutil.copytree(EMBEDDINGS_EXAMPLE, folder / "models")
    config = models / "minilm/config.pbtxt"
    config.write_text(re.sub(r"parameters \{.*?\}\s*\}", "", config.read_text(), flags=re.DOTALL))
    return models


def main():
    arguments = timing_options(argparse.ArgumentParser(description=__doc__), seconds=6)
    require_minilm()
    requests, padded, unpadded = sentences(), Side("padded"), Side("unpadded")
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(models=EMBEDDINGS_EXAMPLE) as ours,
        serving(models=without_padding(Path(scratch))) as plain,
    ):
        expected = [embed(plain, request) for request in requests]
        for _ in range(arguments.rounds):
            for side, server in ((padded, ours), (unpadded, plain)):
                run_round(side, server, requests, expected, arguments.seconds)
        print(unpadded, f"{padded}, {padding_share(ours):.0%} padding", sep="\n")
    is_same = padded.difference <= MAX_DIFFERENCE
    print(
        f"Mean batch, MiniLM with mixed lengths and {CLIENTS} clients: {padded.mean_batch:.1f}, "
        f"with {'the same' if is_same else 'OTHER'} embeddings (target: {TARGET_MEAN_BATCH})"
    )
    return int(padded.mean_batch < TARGET_MEAN_BATCH or not is_same)


if __name__ == "__main__":
    sys.exit(main())
