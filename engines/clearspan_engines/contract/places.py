"""A line of a model's code, and how findings show it."""

Place = tuple[str, int]  # file and line


def is_models_file(file: str, directory: str) -> bool:
    # The folder may also hold the model's environment.
    return file.startswith(f"{directory}/") and "/lib/python" not in file[len(directory) :]


def show_place(place: Place, directory: str, label: str) -> str:
    """Relative to the repository's parent, so clients are not told the server's paths."""
    file, line = place
    return (
        f"{label}{file[len(directory) :]}:{line}"
        if file.startswith(f"{directory}/")
        else f"{file}:{line}"
    )
