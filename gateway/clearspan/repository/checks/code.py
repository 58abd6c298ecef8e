"""Checks a model's Python files or its model.json. A server leaves this to its workers."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from clearspan_engines.checks.model_json import ModelJson
from clearspan_engines.findings.catalogue.configs import FILE_INVALID
from clearspan_engines.findings.finding import Fault, Finding, clip
from clearspan_engines.findings.places import show_file

from .. import layout
from ..config.backends import parse_python
from ..model_source import ModelSource

# A worker never runs the code under these conditions.
_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
_SYNTAX_ERROR_TYPES = ("SyntaxError", "Exception", "BaseException")


def check_code(source: ModelSource) -> list[Finding]:
    """Find faults in the files that each version's worker would read, without running any."""
    reported = {finding.context.get("file") for finding in source.findings}
    findings: list[Finding] = []
    seen: set[Path] = set()
    for version in source.versions:
        file = source.model_file(version)
        if _display_path(source, file) in reported or not file.is_file():
            continue
        if source.engine == "vllm":
            findings += _check_model_json(source, version, file)
        # A model's own interpreter may know newer syntax than ours.
        elif source.engine == "python" and "EXECUTION_ENV_PATH" not in source.config.parameters:
            findings += _check_python(source, version, file, seen)
    return findings


def _check_model_json(source: ModelSource, version: int, file: Path) -> Iterator[Finding]:
    try:
        ModelJson(file, _display_path(source, file), source.name, str(version))
    except Fault as fault:
        yield fault.finding


def _check_python(
    source: ModelSource, version: int, first: Path, seen: set[Path]
) -> Iterator[Finding]:
    """Find syntax errors in `first` and what it imports. No other file can stop a load."""
    search_path = [source.directory / str(version), source.directory]
    pending = [first]
    while pending:
        file = pending.pop()
        if file in seen or not file.is_relative_to(source.directory):
            continue
        seen.add(file)
        try:
            module = parse_python(file)
        except SyntaxError as error:
            yield _syntax_finding(source, file, error)
        except OSError:
            continue
        else:
            for level, name in _imports(module):
                roots = list(file.parents[level - 1 : level]) if level else search_path
                if level or name.partition(".")[0] not in sys.stdlib_module_names:
                    pending += _files_of(name, roots)


def _imports(module: ast.Module) -> Iterator[tuple[int, str]]:
    """Yield each imported name that may be a module, after its number of leading dots."""
    pending: list[ast.AST] = [module]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_TRUE:
            pending += node.orelse
        elif isinstance(node, ast.Try) and any(map(_catches_syntax_errors, node.handlers)):
            pending += [*node.handlers, *node.finalbody]
        else:
            pending += ast.iter_child_nodes(node)


def _catches_syntax_errors(handler: ast.ExceptHandler) -> bool:
    caught = ast.walk(handler.type or ast.Name("BaseException"))
    return any(isinstance(node, ast.Name) and node.id in _SYNTAX_ERROR_TYPES for node in caught)


def _files_of(name: str, roots: list[Path]) -> Iterator[Path]:
    """Yield the files that importing a dotted name runs. The first root with the name wins."""
    for part in name.split("."):
        for root in roots:
            if layout.exists(package := root / part / "__init__.py"):
                yield package
                roots = [root / part]
                break
            if layout.exists(module := root / f"{part}.py"):
                yield module
                return
        else:  # It can only be a namespace package, which may have a part in each root.
            roots = [root / part for root in roots]


def _syntax_finding(source: ModelSource, file: Path, error: SyntaxError) -> Finding:
    shown = _display_path(source, file)
    finding = FILE_INVALID(
        f"{file.relative_to(source.directory)} of model `{source.name}` is not valid Python: "
        f"{error.msg}",
        "correct the line; if it needs a newer Python, set EXECUTION_ENV_PATH",
        model=source.name,
        where=f"{shown}:{error.lineno}" if error.lineno else shown,
        column=error.offset,
    )
    return replace(finding, source=clip((error.text or "").partition("\n")[0], 500))


def _display_path(source: ModelSource, file: Path) -> str:
    return show_file(str(file), str(source.directory), source.label)
