"""Downloads ResNet-18's weights (47 MB) from huggingface.co, and exports it into models/."""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from resnet import ResNet18
from safetensors.torch import load_file

WEIGHTS = ("timm/resnet18.a1_in1k", "model.safetensors")
CLASS_NAMES = ("microsoft/resnet-50", "config.json")  # ImageNet's, which the weights come without
MODELS = Path(__file__).parent / "models"
MAX_BATCH_SIZE = 16
UNREACHABLE = 3  # the exit status, apart from Python's 1 for any other failure


def fetch(source: str, name: str) -> str:
    print(f"{source}: {name}", flush=True)
    try:
        return hf_hub_download(source, name)
    except OSError as error:
        print(f"cannot download {name} from huggingface.co: {error}", file=sys.stderr)
        sys.exit(UNREACHABLE)


def main() -> None:
    names = json.loads(Path(fetch(*CLASS_NAMES)).read_bytes())["id2label"]
    lines = [names[str(index)].partition(",")[0] for index in range(len(names))]
    (MODELS / "top_classes/1/labels.txt").write_text("\n".join(lines))

    network = ResNet18().eval()
    network.load_state_dict(load_file(fetch(*WEIGHTS)))
    # Without `dynamic_shapes`, it would take only the example's batch size.
    batch = {0: torch.export.Dim("batch", min=1, max=MAX_BATCH_SIZE)}
    program = torch.export.export(network, (torch.zeros(2, 3, 224, 224),), dynamic_shapes=[batch])
    target = MODELS / "resnet18/1/model.pt2"
    torch.export.save(program, target)
    print(f"exported {target}")


if __name__ == "__main__":
    main()
