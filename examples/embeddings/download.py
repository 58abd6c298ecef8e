"""Downloads the model (87 MB) and its tokenizer from huggingface.co into models/."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

SOURCE = "Xenova/all-MiniLM-L6-v2"
MODELS = Path(__file__).parent / "models"
TARGETS = {
    "tokenizer.json": MODELS / "tokenizer/1/tokenizer.json",
    "onnx/model.onnx": MODELS / "minilm/1/model.onnx",
}
UNREACHABLE = 3  # the exit status, apart from Python's 1 for any other failure


def main() -> None:
    for name, target in TARGETS.items():
        print(f"{SOURCE}: {name} -> {target}", flush=True)
        try:
            # This shows a progress bar, and keeps a copy in the user's Hugging Face cache.
            cached = hf_hub_download(SOURCE, name)
        except OSError as error:
            print(f"cannot download {name} from huggingface.co: {error}", file=sys.stderr)
            sys.exit(UNREACHABLE)
        shutil.copyfile(cached, target)


if __name__ == "__main__":
    main()
