"""Describes models and writes them out as an ordinary Triton model repository."""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path

CODE = Path(__file__).resolve().parent.parent / "conformance" / "models"


@dataclass
class Model:
    """One model directory.

    `code` is a file in conformance/models/, or an absolute path: each version's model.py.
    `config` is config.pbtxt text; name and backend are added unless `verbatim` is set.
    `files` maps further paths inside the model directory to their text.
    """

    name: str
    code: str | Path | None
    config: str | None
    versions: tuple = (1,)
    files: dict = field(default_factory=dict)
    verbatim: bool = False

    def write(self, repository):
        root = Path(repository) / self.name
        files = {}
        for version in self.versions:
            (root / str(version)).mkdir(parents=True, exist_ok=True)
            if self.code:
                files[f"{version}/support.py"] = (CODE / "support.py").read_text()
                files[f"{version}/model.py"] = (CODE / self.code).read_text()
        if self.config is not None:
            kind = 'backend: "python"' if self.code else 'platform: "ensemble"'
            head = "" if self.verbatim else f'name: "{self.name}"\n{kind}\n'
            files["config.pbtxt"] = head + self.config
        for path, text in (files | self.files).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)


def python_model(name, config, source, **options):
    """A model whose model.py is `source`, after imports of numpy (np) and pb_utils on lines 1-2."""
    head = "import numpy as np\nimport triton_python_backend_utils as pb_utils\n"
    files = {"1/model.py": head + textwrap.dedent(source).lstrip("\n")} | options.pop("files", {})
    return Model(name, "echo.py", config, files=files, **options)


def inp(name, data_type, dims, extra=""):
    return f'input {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {extra} }}\n'


def out(name, data_type, dims, extra=""):
    return f'output {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {extra} }}\n'


NUMBERS = inp("IN", "INT32", [-1]) + out("OUT", "INT32", [-1])
DECOUPLED = "model_transaction_policy { decoupled: true }\n"


def param(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def step(model, inputs, outputs, version=-1):
    """An ensemble step. Both maps go from the model's tensor names to the ensemble's."""
    maps = "".join(
        f'    {kind} {{ key: "{key}" value: "{value}" }}\n'
        for kind, names in (("input_map", inputs), ("output_map", outputs))
        for key, value in names.items()
    )
    return f'  step {{\n    model_name: "{model}"\n    model_version: {version}\n{maps}  }}\n'


def ensemble(name, config, *steps):
    return Model(name, None, f"{config}\nensemble_scheduling {{\n{''.join(steps)}}}\n")


def probe(name, config="", inputs=None, **options):
    """A model whose REPORT output describes the request it was given (models/probe.py)."""
    inputs = inp("IN", "INT32", [-1]) if inputs is None else inputs
    return Model(name, "probe.py", inputs + out("REPORT", "STRING", [1]) + config, **options)


def scale(name, factor, config="", **options):
    """A model that answers OUT = IN * factor (models/scale.py)."""
    return Model(name, "scale.py", NUMBERS + param("factor", factor) + config, **options)
