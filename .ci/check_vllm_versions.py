"""Checks clearspan's uses of vLLM against the source of official releases, without importing them.

It finds missing names and routes, and refused keyword arguments, but no change of behaviour.
"""

import argparse
import ast
import re
import runpy
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ast.parse((ROOT / "engines/clearspan_engines/vllm/library.py").read_text())
ROUTES = runpy.run_path(ROOT / "engines/clearspan_engines/protocol/openai.py")["OPENAI_ROUTES"]
# In library.py, these expressions are an AsyncLLM.
ENGINES = ("llm", "self._llm", "_ObservedLlm", "super()")
# Each row has a module, a class, and attributes that we reach through objects which vLLM returns.
RELIED_ON = """
config CacheConfig block_size
config ModelConfig max_model_len allowed_media_domains allowed_local_media_path
config SchedulerConfig max_num_seqs
config VllmConfig structured_outputs_config
entrypoints.openai.models.serving OpenAIServingModels model_name lora_requests load_lora_adapter
exceptions GracefulHTTPError
exceptions VLLMClientError
logprobs Logprob logprob rank decoded_token
outputs CompletionOutput index text token_ids logprobs cumulative_logprob finish_reason
outputs RequestOutput request_id outputs finished prompt_token_ids
renderers BaseRenderer get_tokenizer render_cmpl_async
renderers.online_renderer OnlineRenderer render_chat
sampling_params SamplingParams skip_reading_prefix_cache
v1.engine.exceptions EngineGenerateError
v1.engine.output_processor OutputProcessor external_req_ids request_states
v1.engine.output_processor RequestState request_id prompt_token_ids prompt_len num_cached_tokens
v1.engine.output_processor RequestState stats
v1.metrics.stats FinishedRequestStats queued_time
v1.metrics.stats IterationStats finished_requests
v1.metrics.stats RequestStateStats scheduled_ts first_token_ts last_token_ts
v1.metrics.stats RequestStateStats num_generation_tokens num_preemptions
"""


@cache
def find(root, module, name):
    """Return a name's module and definition, following imports. Return None if there is none."""
    stem = module.replace(".", "/")
    file = next((f for f in (root / f"{stem}.py", root / stem / "__init__.py") if f.exists()), None)
    for node in ast.walk(ast.parse(file.read_bytes())) if file else ():
        if isinstance(node, ast.ImportFrom):
            for alias in (each for each in node.names if name == (each.asname or each.name)):
                parts = [*module.split("."), *["__init__"] * (file.name == "__init__.py")]
                origin = ".".join(filter(None, [*parts[: -node.level], node.module]))
                return find(root, origin, alias.name)
        elif getattr(node, "name", None) == name and getattr(node, "col_offset", None) == 0:
            return module, node
    return None


def members(root, module, definition):
    """Map the methods, fields and `self.` attributes of a class and its bases to their nodes."""
    found = {}
    for base in definition.bases:
        if parent := find(root, module, ast.unparse(base).partition("[")[0]):
            found |= members(root, *parent)
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found |= {node.attr: node} if ast.unparse(node.value) == "self" else {}
    for node in definition.body:
        for target in getattr(node, "targets", [getattr(node, "target", node)]):
            found[getattr(target, "id", getattr(target, "name", ""))] = node
    return found


def accepts(root, module, definition, keyword):
    if isinstance(definition, ast.ClassDef):
        fields = members(root, module, definition)
        if "__init__" not in fields:
            return keyword in fields
        definition = fields["__init__"]
    names = [each.arg for each in (*definition.args.args, *definition.args.kwonlyargs)]
    return definition.args.kwarg or keyword in names


def problems(root):
    """Yield each use that this release does not support."""
    known = {}  # A name that is imported twice, with a fallback, needs only one of its modules.
    for node in ast.walk(LIBRARY):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("vllm"):
            for name in (alias.name for alias in node.names):
                known[name] = known.get(name) or find(root, node.module, name)
    yield from (f"library.py cannot import {name}" for name in known if not known[name])
    known |= dict.fromkeys(ENGINES, known["AsyncLLM"])
    for node in ast.walk(LIBRARY):
        if isinstance(node, ast.Attribute) and (owner := known.get(ast.unparse(node.value))):
            if member := members(root, *owner).get(node.attr):
                known[ast.unparse(node)] = (owner[0], member) if hasattr(member, "args") else None
            elif node.attr != "model_fields":  # This one is pydantic's.
                yield f"{owner[1].name} has no {node.attr}"
    for node in ast.walk(LIBRARY):
        if isinstance(node, ast.Call) and (callee := known.get(ast.unparse(node.func))):
            refused = (k.arg for k in node.keywords if k.arg and not accepts(root, *callee, k.arg))
            yield from (f"{callee[1].name} takes no argument {keyword}" for keyword in refused)
    for module, name, *attributes in map(str.split, RELIED_ON.strip().splitlines()):
        if owner := find(root, f"vllm.{module}", name):
            yield from (f"{name} has no {a}" for a in attributes if a not in members(root, *owner))
        else:
            yield f"vllm.{module} has no {name}"
    yield from (f"no route POST {p}" for p in ROUTES.keys() - routes(root / "vllm/entrypoints"))


def routes(folder):
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from routes(entry)
        elif entry.name == "api_router.py":
            yield from re.findall(r'router\.post\(\s*"([^"]+)"', entry.read_text(encoding="utf-8"))


def download(folder):
    """Fetch the wheels of the oldest and the newest release that the `vllm` extra admits."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (admitted,) = project["optional-dependencies"]["vllm"]
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    for requirement in (admitted.replace(">=", "=="), admitted):
        subprocess.run([*command, "--dest", folder, requirement], check=True)
    return sorted(Path(folder).glob("*.whl"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("releases", nargs="*", type=Path, default=[], help="wheels or folders")
    choice.add_argument("--download", action="store_true", help=download.__doc__)
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        for release in options.releases or download(folder):
            root = zipfile.Path(release) if zipfile.is_zipfile(release) else release
            if not (root / "vllm/entrypoints/__init__.py").exists():
                parser.error(f"{release} is not a wheel of vLLM, or a folder that holds `vllm`")
            found = sorted(set(problems(root)))
            print(f"{release.name}: {'FAILED' if found else 'ok'}", *found, sep="\n  ")
            failed |= bool(found)
    sys.exit(failed)
