"""The pytest plugin: two fixtures, and a check for late findings at the end of each test.

Every pytest run in the environment imports this module, whatever the version of pytest. So it
imports `clearspan.testing` only when a fixture is used, and its hooks use the older wrappers.

Both fixtures are factories, which a test or a fixture of any scope may call. What they open belongs
to that caller, and closes when it ends.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pytest

if TYPE_CHECKING:
    from pluggy import Result

    from .testing import LoadedModel, ServedRepository

T = TypeVar("T")

_PLUGIN_NAME = "clearspan-lifetimes"


@dataclass
class _Owner:
    """A test or a fixture that is running. `adopt` has a stack closed at its end."""

    file: Path
    adopt: Callable[[ExitStack], object]


@dataclass(eq=False)
class _KitPlugin:
    """Knows who is calling a factory, and what is open."""

    root: Path
    _owners: list[_Owner] = field(default_factory=list)
    _open: list[object] = field(default_factory=list)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Result[Any], None]:
        file = getattr(fixturedef.func, "__globals__", {}).get("__file__") or self.root / "_"
        self._owners.append(_Owner(Path(file), lambda stack: request.addfinalizer(stack.close)))
        yield
        self._owners.pop()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Result[None], None]:
        """Raise late findings here, since in a teardown they would fail whichever test is last."""
        __tracebackhide__ = True
        opened = ExitStack()
        self._owners.append(_Owner(Path(getattr(item, "path", self.root / "_")), opened.push))
        outcome = yield
        self._owners.pop()
        try:
            try:
                opened.__exit__(*outcome.excinfo or (None, None, None))
            finally:
                self._check_shared(item)
        except Exception as error:
            if outcome.excinfo is None:
                outcome.force_exception(_without_plumbing(error))
            else:  # The test's own failure comes first, but this may be the reason for it.
                item.add_report_section("call", "findings", str(error))

    def _check_shared(self, item: pytest.Item) -> None:
        """Check what outlives the test, including what a fixture has opened in a `with` block."""
        __tracebackhide__ = True
        if f"{__package__}.testing" not in sys.modules:
            return
        from .testing import LoadedModel, ServedRepository

        with ExitStack() as checks:  # Each is checked, even if another raises.
            for value in (*self._open, *(getattr(item, "funcargs", None) or {}).values()):
                if type(value) is LoadedModel or type(value) is ServedRepository:
                    checks.callback(value.check)

    def enter(self, manager: AbstractContextManager[T]) -> T:
        __tracebackhide__ = True
        stack = ExitStack()
        value = stack.enter_context(manager)
        self._open.append(value)
        stack.callback(self._open.remove, value)
        self._owner().adopt(stack)
        return value

    def resolve(self, directory: str | os.PathLike[str]) -> Path:
        """Look beside the caller's file, then in each folder above it, and then in the current one.

        The search stops at pytest's root folder.
        """
        path, beside = Path(directory).expanduser(), self._owner().file.absolute().parent
        above = [folder for folder in beside.parents if folder.is_relative_to(self.root)]
        candidates = [folder / path for folder in (beside, *above, Path.cwd())]
        # If there is none, the likeliest gives the most useful error.
        near = (each for each in candidates if each.parent.exists())
        return next((each for each in candidates if each.exists()), next(near, candidates[0]))

    def _owner(self) -> _Owner:
        if not self._owners:
            raise RuntimeError("call this from a test, or from a fixture before its `yield`")
        return self._owners[-1]


def _without_plumbing(error: Exception) -> BaseException:
    """Start the traceback at the model's own frames, since no line of the test led here."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"].startswith(("clearspan", "contextlib")):
        frames = frames.tb_next
    if frames is None:  # pytest would show its own frames instead.
        return pytest.fail.Exception(str(error), pytrace=False)
    return error.with_traceback(frames)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_KitPlugin(config.rootpath), _PLUGIN_NAME)


def _factory(
    config: pytest.Config, manager: Callable[..., AbstractContextManager[T]]
) -> Callable[..., T]:
    plugin = cast(_KitPlugin, config.pluginmanager.get_plugin(_PLUGIN_NAME))

    def open_for_caller(directory: str | os.PathLike[str], **options: Any) -> T:
        __tracebackhide__ = True
        return plugin.enter(manager(plugin.resolve(directory), **options))

    return open_for_caller


@pytest.fixture(scope="session")
def clearspan_model(pytestconfig: pytest.Config) -> Callable[..., LoadedModel]:
    """Give a function that loads a Python model in this process, as `load_model` does."""
    from .testing import load_model

    return _factory(pytestconfig, load_model)


@pytest.fixture(scope="session")
def clearspan_server(pytestconfig: pytest.Config) -> Callable[..., ServedRepository]:
    """Give a function that serves a repository on free ports, as `serve_repository` does."""
    from .testing import serve_repository

    return _factory(pytestconfig, serve_repository)
