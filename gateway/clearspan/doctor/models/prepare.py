"""Imports one engine's library, describes its build in library.json, and saves its tiny models.

Usage: python prepare.py MODULE FOLDER LIMIT_SECS. It imports nothing of clearspan's, since vLLM may
have a Python of its own. `tiny_models.py` says what the models compute.
"""

import faulthandler
import json
import os
import signal
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

WORDS = ["<unk>", "</s>", *"abcdefghijklmnopqrstuvwxyz"]


def cuda_of(module):
    if module.__name__ == "onnxruntime":
        # A build from source may have the provider without recording its version of CUDA.
        has_provider = "CUDAExecutionProvider" in module.get_available_providers()
        return (getattr(module, "cuda_version", "") or "(version unknown)") if has_provider else ""
    return import_module("torch").version.cuda or ""


def save_torch(folder):
    import torch

    class Tiny(torch.nn.Module):
        def forward(self, image, kernel, matrix):
            return torch.relu(torch.nn.functional.conv2d(image, kernel)) @ matrix

    examples = (torch.ones(1, 2, 8, 8), torch.ones(4, 2, 3, 3), torch.ones(6, 5))
    torch.jit.save(torch.jit.trace(Tiny(), examples), str(folder / "model.pt"))
    torch.export.save(torch.export.export(Tiny(), examples), str(folder / "model.pt2"))


def save_vllm(folder):
    """Save a Llama of one layer that recites the alphabet.

    Each word's embedding is a unit vector, which the head maps to the next word. The layer's random
    weights are too small to change that, unless a kernel goes wrong.
    """
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.005,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=1,
    )
    model, unit_vectors = LlamaForCausalLM(config), torch.eye(len(WORDS), config.hidden_size)
    model.model.embed_tokens.weight.data = unit_vectors
    model.lm_head.weight.data = unit_vectors.roll(1, dims=0)
    model.save_pretrained(folder / "weights")
    words = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=WORDS[1])
    tokenizer.save_pretrained(folder / "weights")


def main(name, folder, limit_secs):
    faulthandler.enable()
    # The alarm ends a hung library's process even if the parent has been killed meanwhile.
    signal.alarm(int(limit_secs) + 5)
    warnings.simplefilter("ignore")
    build = {}
    # A package that was uninstalled may leave an empty folder, which has no origin.
    if (spec := find_spec(name)) and spec.origin:
        module = import_module(name)
        build = {"version": str(module.__version__), "cuda": cuda_of(module)}
    (folder / "library.json").write_text(json.dumps({"module": name, **build}))
    if build and (save := {"torch": save_torch, "vllm": save_vllm}.get(name)):
        save(folder)
    os._exit(0)  # PyTorch takes a second to shut down, and nothing is left to save.


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
