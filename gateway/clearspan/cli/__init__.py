"""The `clearspan` command: one module for each subcommand."""


def main() -> None:
    from .app import app

    app()
