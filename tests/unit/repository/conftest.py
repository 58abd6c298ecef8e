import pytest

from clearspan.repository.model_source import ReadOptions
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
