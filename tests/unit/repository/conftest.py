from pathlib import Path

import pytest

from clearspan.repository.config.defaults import fill_backend, fill_defaults
from clearspan.repository.config.pbtxt.parser import parse
from clearspan.repository.model_source import ConfigText, ModelSource, ReadOptions
from clearspan.repository.reader import read_model
from clearspan.repository.survey import survey_repositories

PLAIN_MODEL = "class TritonPythonModel:\n    pass\n"


class Repository:
    """A model repository in a temporary folder called `models`."""

    def __init__(self, path):
        self.path = path
        path.mkdir()

    def add(self, name, config, files=None):
        """Write a model. Unless `files` is given, it is a Python model with one version."""
        directory = self.path / name
        directory.mkdir(exist_ok=True)
        files = {"1/model.py": PLAIN_MODEL} if files is None else files
        if config is not None:
            files = {"config.pbtxt": config, **files}
        for filename, content in files.items():
            (directory / filename).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else content.encode()
            (directory / filename).write_bytes(data)
        return directory

    def read(self, config, files=None, override=None, **options):
        return read_model(self.add("m", config, files), ReadOptions(**options), override)

    def survey(self):
        return survey_repositories([self.path], ReadOptions())


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "models")


@pytest.fixture
def model_source():
    """Make the ModelSource of a model `m` from its config's text, with no files.

    It is a Python model unless the config says otherwise. Keywords are those of ReadOptions.
    """

    def make(config_text, **keywords):
        parsed, options = parse(config_text), ReadOptions(**keywords)
        assert not parsed.faults
        engine = fill_backend(parsed.config, ["model.py"])
        fill_defaults(parsed.config, "m", options.gpus)
        text = ConfigText("models/m/config.pbtxt", config_text.split("\n"), parsed.lines)
        directory = Path("/nonexistent/models/m")
        return ModelSource("m", directory, "models/m", parsed.config, text, options, [1], engine)

    return make
