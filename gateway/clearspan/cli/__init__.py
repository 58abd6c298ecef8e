"""The `clearspan` command: one module for each subcommand, which app.py lists.

Most commands open a Reader, get JSON documents from it, pass them through analysis/, and print a
page from render/ or, with --json, the document itself. A command's docstring is its --help. Each
imports its heavy parts only when it runs, so that --help stays quick.
"""


def main() -> None:
    from .app import app

    app()
