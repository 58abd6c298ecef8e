"""vLLM models for tests and benchmarks: on the CPU, under the build in .venv-vllm."""

import base64
import io
import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download, list_repo_files
from PIL import Image
from safetensors.numpy import save_file

from harness import TIMEOUT, Model, Server, launch, param, strings, wait_until
from harness.needs import ROOT, TOOLS
from harness.services import service

VLLM_ENVIRONMENT = ROOT / ".venv-vllm"
CHAT_EXAMPLE = ROOT / "examples" / "chat"
_MODEL_FILES = (".json", ".txt", ".jinja", ".safetensors")
# A start takes half a minute on idle cores, and much longer on busy ones.
START_SECS = 900
NO_TELEMETRY = launch.NO_TELEMETRY | {"VLLM_NO_USAGE_STATS": "1"}
CPU_VARIABLES = NO_TELEMETRY | {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # One process less. With that, more than one thread is ruinous on busy cores.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # or the first request for logprobs waits for a compiler
}
_SMALL = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 256 << 20}
TEXT_MODEL = _SMALL | {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "max_model_len": 512,
    "max_num_seqs": 8,
}
VISION_MODEL = _SMALL | {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "max_model_len": 512,
    "max_num_seqs": 2,
    "limit_mm_per_prompt": {"image": 1},
    "mm_processor_kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}},
}
EMBEDDING_MODEL = _SMALL | {"model": "sentence-transformers/all-MiniLM-L6-v2", "runner": "pooling"}
RERANKING_MODEL = EMBEDDING_MODEL | {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"}
SPEECH_MODEL = _SMALL | {
    "model": "openai/whisper-tiny",
    "max_num_seqs": 2,
    "max_num_batched_tokens": 2048,
}
TOOL_CALLING = {
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "chat_template": str(Path(__file__).with_name("tools.jinja")),
}
PROMPT = "The capital of France is"
WEATHER_QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
COLOR_PROMPT = "<|im_start|>User:<image>What color is this image?<end_of_utterance>\nAssistant:"


def vllm_python():
    python = VLLM_ENVIRONMENT / "bin" / "python"
    if not python.exists():
        pytest.skip("needs vLLM for the CPU: run .ci/install/vllm.sh")
    return python


def downloaded(arguments):
    """The engine arguments, with the model's hub name replaced by a folder of its files.

    Given a name, vLLM asks the hub for one revision's listing and files, which a mirror may not
    have. A folder also keeps the download out of the time that a load is allowed.
    """
    name = arguments["model"]
    folder = TOOLS / "models" / name
    complete = folder / ".complete"
    if not complete.exists():
        for file in list_repo_files(name):
            if file.endswith(_MODEL_FILES) and not file.startswith(("onnx/", "openvino/")):
                hf_hub_download(name, file, local_dir=folder)
        complete.touch()
    return arguments | {"model": str(folder)}


def with_bos_token(arguments, folder):
    """Copy a model to `folder`, so that its tokenizer adds a BOS token, as does its chat template.

    Gemma 3 is like that, but is too large for a test.
    """
    original = Path(arguments["model"])
    folder.mkdir()
    for file in original.iterdir():
        if not file.name.startswith("tokenizer"):
            (folder / file.name).symlink_to(file)
    settings = json.loads((original / "tokenizer_config.json").read_text())
    document, bos = json.loads((original / "tokenizer.json").read_text()), settings["bos_token"]
    first = {"SpecialToken": {"id": bos, "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    bos_id = document["model"]["vocab"][bos]
    document["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": True}))
    return arguments | {"model": str(folder)}


def vllm_model(name, arguments, config="", files=None, environment=VLLM_ENVIRONMENT):
    head = 'backend: "vllm"\ninstance_group [ { kind: KIND_MODEL } ]\n'
    if environment:
        head += param("EXECUTION_ENV_PATH", environment)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, indent=2)
    files = {"1/model.json": text} | (files or {})
    return Model(name, None, head + config, files=files, verbatim=True)


def write_adapter(folder):
    """A LoRA adapter of random weights, large enough to change what SmolLM2 says."""
    folder.mkdir(parents=True)
    random, hidden, rank = np.random.default_rng(0), 576, 8
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{half}.weight": random.normal(
            0, 0.3, shape
        ).astype(np.float32)
        for layer in range(30)
        for half, shape in (("A", (rank, hidden)), ("B", (hidden, rank)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def wait_loaded(server):
    """Wait until each model is ready or has failed. Returns the reasons of those that failed."""

    def settled():
        index = server.http.post("/v2/repository/index").json()
        return all(entry.get("state") in ("READY", "UNAVAILABLE") for entry in index) and index

    server.wait_started("live")
    index = wait_until(settled, "the models have loaded", START_SECS)
    return {entry["name"]: entry["reason"] for entry in index if "reason" in entry}


@contextmanager
def serving(directory, models, flags=(), env=CPU_VARIABLES):
    """A server whose loads have settled, and the reasons of those that failed."""
    server = Server(directory, models, flags, env=env)
    try:
        yield server, wait_loaded(server)
    finally:
        server.__exit__()


@contextmanager
def vllm_serve(directory, name, arguments, python=None, env=CPU_VARIABLES):
    """Run vLLM's own server on the arguments of a model.json, and yield its URL.

    The command `vllm serve` looks for a distribution named vllm, which the CPU build is not. So
    this starts the module whose server that command runs.
    """
    port = launch.free_port()
    command = [python or vllm_python(), "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += [f"--served-model-name={name}", f"--host={launch.HOST}", f"--port={port}"]
    for key, value in arguments.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
    url = f"http://{launch.HOST}:{port}"
    with service(directory, command, f"{url}/health", env=env):
        yield url


def openai_client_for(url):
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key="unused",
        max_retries=0,
        timeout=5 * TIMEOUT,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def call_directly(python, environment, **job):
    """What direct.py gets from the libraries themselves, with no clearspan in between."""
    done = subprocess.run(
        [python, Path(__file__).with_name("direct.py")],
        input=json.dumps(job),
        env=environment,
        capture_output=True,
        text=True,
        timeout=START_SECS,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(done.stdout.rpartition("RESULT ")[2].splitlines()[0])


def inputs(prompt, sampling=None, *flags, **more):
    """A request's tensors. `flags` names the BOOL inputs that are true."""
    tensors = {"text_input": strings([prompt.encode()])}
    if sampling is not None:
        tensors["sampling_parameters"] = strings([json.dumps(sampling).encode()])
    return tensors | {flag: np.array([True]) for flag in flags} | more


def greedy(max_tokens, **more):
    return {"temperature": 0, "max_tokens": max_tokens} | more


def sampled_ids(logprobs):
    return [int(next(iter(position))) for position in json.loads(logprobs)]


def image_base64(color, size=(64, 48), format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, color).save(file, format)
    return base64.b64encode(file.getvalue())


def about_image(url, **more):
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What color is this image?"},
    ]
    messages = [{"role": "user", "content": parts}]
    return {"model": "vision", "messages": messages, "temperature": 0} | more


def image_url(color):
    return f"data:image/png;base64,{image_base64(color).decode()}"


def vllm_metric(server, name, model="llm"):
    pattern = rf'^vllm:{name}\{{[^}}]*model="{model}"[^}}]*\}} (\S+)'
    return sum(map(float, re.findall(pattern, server.scrape().text, re.MULTILINE)))


def engine_spans(server, id):
    """The spans that the engine made for a request, by name, once it has sent them."""

    def inner():
        spans = server.trace(id)["spans"]
        return {s["name"]: s for s in spans if s["attributes"]["clearspan.span.kind"] == "inner"}

    return wait_until(inner, "the engine's spans are in the trace")
