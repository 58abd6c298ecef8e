"""A line of a model's code, and how findings show it."""

Place = tuple[str, int]  # file and line


def is_models_file(file: str, directory: str) -> bool:
    # The folder may also hold the model's environment.
    return file.startswith(f"{directory}/") and "/lib/python" not in file[len(directory) :]


def show_file(file: str, directory: str, label: str) -> str:
    """Relative to the repository's parent, so clients are not told the server's paths."""
    return f"{label}{file[len(directory) :]}" if file.startswith(f"{directory}/") else file


def show_place(place: Place, directory: str, label: str) -> str:
    return f"{show_file(place[0], directory, label)}:{place[1]}"
