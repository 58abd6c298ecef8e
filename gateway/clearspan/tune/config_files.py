"""The users' config files: their text with other knobs, the diff to that, and writing it."""

import codecs
import difflib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from ..replay.errors import ReplayError
from ..repository import layout
from .knobs import Knobs, TunableModel
from .pbtxt_editor import PbtxtEditor

# Each codec keeps the BOM in the text, so that it is written back. UTF-32's BOM begins as UTF-16's.
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True)
class ConfigFile:
    """A config as it was when the command began. `data` is None if the model has no config."""

    path: Path
    data: bytes | None

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        try:
            return cls(path, path.read_bytes())
        except FileNotFoundError:
            return cls(path, None)
        except OSError as error:
            raise ReplayError(f"{path} cannot be read: {error.strerror}.") from None

    @property
    def encoding(self) -> str:
        data = self.data or b""
        return next(
            (name for bom, name in _WIDE_ENCODINGS.items() if data.startswith(bom)), "utf-8"
        )

    @property
    def text(self) -> str:
        return (self.data or b"").decode(self.encoding, "surrogateescape")

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, "surrogateescape")


def with_knobs(text: str, model: TunableModel, knobs: Knobs) -> str:
    """Edit a model's config so that it has these knobs."""
    if "\r" in text and "\n" not in text:
        return with_knobs(text.replace("\r", "\n"), model, knobs).replace("\n", "\r")
    editor, before, batcher = PbtxtEditor(text), model.knobs, model.batcher_path
    if knobs.max_batch_size != before.max_batch_size:
        editor.set(("max_batch_size",), str(knobs.max_batch_size))
    if before.dynamic_batching and not knobs.dynamic_batching:
        editor.remove("dynamic_batching")
    else:
        if knobs.preferred_batch_size != before.preferred_batch_size:
            editor.remove(*batcher, "preferred_batch_size")
            if sizes := list(knobs.preferred_batch_size):
                editor.set((*batcher, "preferred_batch_size"), str(sizes))
        if knobs.queue_delay_us != before.queue_delay_us:
            editor.set((*batcher, "max_queue_delay_microseconds"), str(knobs.queue_delay_us))
    # Auto-complete adds a batcher only to a config that has no max_batch_size.
    is_implied = before.dynamic_batching and knobs.max_batch_size == before.max_batch_size
    if knobs.dynamic_batching and not is_implied and not editor.has("dynamic_batching"):
        editor.set(("dynamic_batching",), "{ }")
    if knobs.instances != before.instances:
        editor.set(("instance_group", model.instance_group, "count"), str(knobs.instances))
    if knobs.threads != before.threads:
        editor.set_parameter(model.thread_parameter, str(knobs.threads))
    return editor.text


def diff_root(files: list[ConfigFile], directories: list[Path]) -> Path:
    """Choose where the diff's paths start: here if the files are below, or else the repository."""
    with suppress(OSError):
        if all(file.path.is_relative_to(Path.cwd()) for file in files):
            return Path.cwd()
    return Path(os.path.commonpath([directory.parent for directory in directories]))


def unified_diff(texts: Mapping[ConfigFile, str], root: Path) -> str:
    """Return a diff to the new texts, which `git apply` or `patch -p1` takes in `root`."""
    return "".join(line for file, text in texts.items() for line in _diff_lines(file, text, root))


def _diff_lines(file: ConfigFile, text: str, root: Path) -> Iterator[str]:
    name = file.path.relative_to(root).as_posix()
    name += "\t" if " " in name else ""  # Without the tab, patch ends the name at its first space.
    # `splitlines` would also split at a form feed, which patch does not.
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", each) for each in (file.text, text))
    old_name = "/dev/null" if file.data is None else f"a/{name}"
    for line in difflib.unified_diff(old, new, old_name, f"b/{name}"):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def write_configs(texts: Mapping[ConfigFile, str]) -> None:
    """Replace each file in one step, once all are known to be unchanged and writable."""
    for file in texts:
        # The config is NAME/config.pbtxt, or NAME/configs/OTHER.pbtxt.
        if origin := next(filter(None, map(layout.origin_of, file.path.parents[1:3])), ""):
            raise ReplayError(
                f"The models were downloaded from {origin}, so nothing was written. Apply the "
                "diff to the configs that you upload there."
            )
    with ExitStack() as cleanup:
        drafts = {}
        try:
            for file, text in texts.items():
                target = file.path.resolve()  # A link stays a link.
                # A server that polls its repository passes over a name that starts with a dot.
                draft = target.with_name(f".{target.name}.{os.getpid()}.tune")
                cleanup.callback(draft.unlink, missing_ok=True)
                draft.write_bytes(file.encode(text))
                if target.exists():
                    shutil.copymode(target, draft)
                    with suppress(PermissionError):
                        os.chown(draft, target.stat().st_uid, target.stat().st_gid)
                drafts[draft] = target
            for file in texts:
                if ConfigFile.read(file.path) != file:
                    raise ReplayError(
                        f"{file.path} changed while tune ran, so nothing was written."
                    )
            for draft, target in drafts.items():
                draft.replace(target)
        except OSError as error:
            raise ReplayError(f"{target} cannot be written: {error.strerror}.") from None
