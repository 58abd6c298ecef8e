"""Where a model's code is, and how findings show a line of it."""

import os

Place = tuple[str, int]  # A place is a file and a line number.


def python_source(model_file: str) -> str:
    """Return the file that a Python model runs. As in Triton, `model/` wins over `model.py`."""
    package = f"{model_file.removesuffix('.py')}/__init__.py"
    # Path.is_file would raise for a name that is too long, or a folder that may not be read.
    return package if os.path.isfile(package) else model_file  # noqa: PTH113


def is_models_file(file: str, directory: str) -> bool:
    # The folder may also hold the model's environment.
    return file.startswith(f"{directory}/") and "/lib/python" not in file[len(directory) :]


def show_file(file: str, directory: str, label: str) -> str:
    """Show a path relative to the repository's parent, to hide the server's paths from clients."""
    return f"{label}{file[len(directory) :]}" if file.startswith(f"{directory}/") else file


def under_label(label: str, relative: os.PathLike[str] | str) -> str:
    """Show a path within a model's folder. `Path` would drop a slash if the label is a URL."""
    path = os.fspath(relative)
    return label if path == "." else os.path.join(label, path)  # noqa: PTH118


def show_place(place: Place, directory: str, label: str) -> str:
    return f"{show_file(place[0], directory, label)}:{place[1]}"
