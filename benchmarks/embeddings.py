"""The embeddings example, against Triton running the same ONNX session in a Python model.

This Triton build has no ONNX backend. Run examples/embeddings/download.py first.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from loads import (
    EMBEDDINGS_EXAMPLE,
    HERE,
    TRITON,
    Workload,
    in_turns,
    require_minilm,
    run,
    serving,
    timing_options,
)

from harness import json_tensor, strings

TEXT = strings([[b"A stream that never ends is hard to debug without a trace of each request."]])


class Sentences(Workload):
    first_answer = None

    def http_request(self):
        return json.dumps({"inputs": [json_tensor("TEXT", TEXT)]}).encode(), {}

    def check(self, server):
        reply = server.http.post(self.path(), content=self.http_request()[0]).raise_for_status()
        answer = reply.json()["outputs"][0]["data"]
        Sentences.first_answer = Sentences.first_answer or answer
        np.testing.assert_allclose(answer, Sentences.first_answer, atol=1e-4)


def for_triton(folder):
    models = shutil.copytree(EMBEDDINGS_EXAMPLE, folder / "models")
    config = models / "minilm/config.pbtxt"
    config.write_text(config.read_text().replace('"onnxruntime"', '"python"'))
    shutil.copyfile(HERE / "peers/onnx_in_python.py", models / "minilm/1/model.py")
    run(TRITON, "--install-only")
    pip = Path(os.environ.get("TRITON_VENV", HERE.parent / ".tools/triton"), "bin/pip")
    same = [f"{name}=={version(name)}" for name in ("onnxruntime", "tokenizers")]
    run(str(pip), "install", "--quiet", "--no-deps", *same)
    return models


def main():
    arguments = timing_options(argparse.ArgumentParser(description=__doc__), rounds=5)
    require_minilm()
    ratios = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(models=EMBEDDINGS_EXAMPLE) as ours,
        serving(TRITON, for_triton(Path(scratch))) as peer,
    ):
        for clients in (1, 32):
            work = Sentences("embeddings", "json", "embeddings", clients=clients)
            a, b = in_turns([(work, ours), (work, peer)], arguments)
            ratios.append(a.rate_ratio)
            rates = f"ours {a.rate:.0f}/s, Triton {b.rate:.0f}/s, ratio {a.rate_ratio:.2f}"
            print(f"{clients:2} clients: {rates}", flush=True)
    return int(min(ratios) < 1)


if __name__ == "__main__":
    sys.exit(main())
