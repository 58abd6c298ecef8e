"""Downloads and the cache, over obstore's store in memory."""

import asyncio
import errno
import json
import os
import random
import shutil
from dataclasses import fields
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from obstore.exceptions import GenericError
from obstore.store import MemoryStore

from clearspan.replay.errors import ReplayError
from clearspan.repository import layout
from clearspan.repository.fingerprint import stamp
from clearspan.repository.load_runner import LoadRunner
from clearspan.repository.object_storage import bucket, client, download
from clearspan.repository.object_storage.buckets import Buckets
from clearspan.repository.registry import ModelEntry
from clearspan.tune.config_files import ConfigFile, write_configs
from clearspan_engines.findings.finding import Fault

URL = "s3://127.0.0.1:9/bucket/r"
KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_REGION": "here"}


class Store:
    """Records the keys that are read, and calls `on_read` before each."""

    def __init__(self):
        self.memory = MemoryStore()
        self.reads = []
        self.on_read = lambda key: None
        self.is_down = False
        self.listed_folders = None  # If set, these are listed whatever the objects are.

    def put(self, files):
        for path, data in files.items():
            self.memory.put(f"r/{path}", data)

    def __getattr__(self, name):
        if self.is_down:
            raise GenericError("ConnectionRefused")
        return getattr(self.memory, name)

    async def list_with_delimiter_async(self, prefix):
        listing = await self.__getattr__("list_with_delimiter_async")(prefix)
        if self.listed_folders is not None:
            listing["common_prefixes"] = [f"r/{name}" for name in self.listed_folders]
        return listing

    async def get_async(self, key, options):
        self.reads.append(key.removeprefix("r/"))
        self.on_read(key)
        return await self.memory.get_async(key, options=options)


class Process:
    """One server's view of the repository. Its locks are its own, as another process's would be."""

    def __init__(self, runner, cache):
        self.events, self.findings, self.run = [], [], runner.run
        self.buckets = Buckets([URL], cache, cache, KEYS, self.log, self.findings.append)
        self.run(self.buckets.open())

    def log(self, event, **fields):
        self.events.append((event, fields))

    def path(self, model="m"):
        return next(path for path in self.buckets.directories() if path.name == model)

    def names(self):
        self.run(self.buckets.refresh())
        return [path.name for path in self.buckets.directories()]

    def fetch(self, model="m"):
        return self.run(self.buckets.fetch(self.path(model)))

    def fetch_or_reuse(self):
        return self.run(self.buckets.fetch_or_reuse(self.path(), self.findings.append))

    def release(self, *in_use):
        async def release():
            self.buckets.release("m", in_use)
            await self.buckets._tasks.wait()

        self.run(release())


@pytest.fixture
def store(monkeypatch):
    store = Store()
    store.put({"m/config.pbtxt": b"config", "m/1/model.py": b"one"})
    monkeypatch.setattr(client, "open_store", lambda url, credentials: store)
    monkeypatch.setattr(bucket, "_SETTLE_SECS", 0)
    return store


@pytest.fixture
def start(store, tmp_path):
    processes = []

    def start():
        processes.append(Process(runner, tmp_path))
        return processes[-1]

    with asyncio.Runner() as runner:
        yield start
        for process in processes:
            runner.run(process.buckets.close())


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_only_the_fetched_model_is_downloaded_and_a_restart_downloads_nothing(store, start):
    store.put({"other/1/model.py": b"x", ".hidden/a": b"x", "README": b"x"})
    process = start()
    assert [path.name for path in process.buckets.directories()] == ["m", "other"]

    folder = process.fetch()

    assert files_in(folder) == {"config.pbtxt": b"config", "1/model.py": b"one"}
    assert process.path().resolve() == folder
    assert layout.label_of(folder) == layout.label_of(process.path()) == "s3://bucket/r/m"
    assert start().fetch() == folder
    assert sorted(store.reads) == ["m/1/model.py", "m/config.pbtxt"]


def test_an_update_fetches_what_changed_and_leaves_the_running_copy_until_it_is_free(store, start):
    first, second = start(), start()
    old = first.fetch()
    assert second.fetch() == old
    store.put({"m/1/model.py": b"two"})
    store.reads.clear()

    new = first.fetch()
    first.release(new)

    assert store.reads == ["m/1/model.py"]
    assert (new / "config.pbtxt").samefile(old / "config.pbtxt")
    assert (files_in(old)["1/model.py"], files_in(new)["1/model.py"]) == (b"one", b"two")
    second.release()
    first.release()
    assert not old.parent.exists()
    assert new.exists()


def test_two_servers_that_start_together_share_one_download(store, start):
    processes = [start(), start()]

    async def fetch_both():
        return await asyncio.gather(*(p.buckets.fetch(p.path()) for p in processes))

    assert len(set(processes[0].run(fetch_both()))) == 1
    assert len(store.reads) == 2


def test_a_large_file_arrives_in_ranges_and_shows_progress(store, start, monkeypatch):
    monkeypatch.setattr(download, "RANGE_BYTES", 1000)
    monkeypatch.setattr(download, "_PROGRESS_SECS", 0)
    weights = random.Random(0).randbytes(30_500)
    store.put({"m/1/weights": weights, "m/1/__init__.py": b""})
    process = start()

    files = files_in(process.fetch())

    assert (files["1/weights"], files["1/__init__.py"]) == (weights, b"")
    first, *progress, last = process.events
    assert (first[0], last[0], last[1]["bytes"]) == ("download_started", "download_finished", 30509)
    assert any(0 < fields["received_bytes"] < 30509 for _, fields in progress)


@pytest.mark.parametrize("changed", ["m/1/model.py", "m/config.pbtxt", "m/1/added.py"])
def test_an_upload_during_the_download_gives_the_new_state_whole(store, start, changed):
    def upload(key):
        if len(store.reads) == 2:
            store.put({changed: b"new"})

    store.on_read = upload

    expected = {"config.pbtxt": b"config", "1/model.py": b"one", changed[2:]: b"new"}
    assert files_in(start().fetch()) == expected


def test_a_model_that_never_stops_changing_is_not_loaded(store, start):
    store.on_read = lambda key: store.put({"m/1/model.py": b"again"})
    process = start()

    with pytest.raises(Fault, match="kept changing"):
        process.fetch()
    assert not process.path().exists()


def test_a_download_that_fails_is_never_used_and_is_resumed(store, start, monkeypatch):
    def fail(key):
        if len(store.reads) == 2:
            raise GenericError("TimedOut")

    monkeypatch.setattr(download, "PARALLEL_RANGES", 1)
    store.on_read = fail
    process = start()
    with pytest.raises(Fault, match=r"s3://bucket/r/m/config\.pbtxt cannot be read"):
        process.fetch()
    assert not process.path().exists()

    assert len(files_in(start().fetch())) == 2
    assert store.reads == ["m/1/model.py", "m/config.pbtxt", "m/config.pbtxt"]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(b"ONE")])
def test_a_cached_file_that_was_deleted_or_edited_is_downloaded_again(store, start, damage):
    damage(start().fetch() / "1/model.py")

    assert files_in(start().fetch())["1/model.py"] == b"one"
    assert len(store.reads) == 3


def test_a_cache_that_was_emptied_is_made_again(start, tmp_path):
    process = start()
    process.fetch()
    shutil.rmtree(tmp_path)

    assert process.fetch() == process.path().resolve()


def test_a_model_too_large_for_the_disk_is_refused_before_any_download(store, start, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4))

    with pytest.raises(Fault, match="it needs 9 B, and 4 B is free") as raised:
        start().fetch()
    assert raised.value.finding.code == "model_cache_unusable"
    assert store.reads == []


def test_a_disk_that_fills_gets_its_room_back_and_keeps_the_old_copy(store, start, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    process = start()
    old = process.fetch()
    store.put({"m/2/model.py": b"two"})
    monkeypatch.setattr(download, "_mark_whole", full)

    with pytest.raises(Fault, match="No space left on device"):
        process.fetch()
    assert list(old.parent.parent.glob("*/m")) == [old]


@pytest.mark.parametrize(
    ("path", "problem"),
    [("m/1", "`r/m/1` in s3://bucket/r cannot be a file"), ("m/" + "x" * 300, "name too long")],
)
def test_an_object_that_cannot_be_a_file_fails_its_model_alone(store, start, path, problem):
    store.put({path: b"data", "other/1/model.py": b"x"})
    process = start()

    with pytest.raises(Fault, match=problem):
        process.fetch()
    assert files_in(process.fetch("other")) == {"1/model.py": b"x"}


def test_an_outage_keeps_the_names_and_the_last_copy(store, start):
    process = start()
    folder = process.fetch()
    store.is_down = True

    process.run(process.buckets.refresh())

    assert process.run(process.buckets.models_to_load({process.path(): True})) == []
    assert process.fetch_or_reuse() == folder
    assert [(f.code, f.severity) for f in process.findings] == [
        ("repository_unavailable", "warning")
    ] * 2
    with pytest.raises(Fault, match="refuses connections"):
        process.fetch()


def test_a_slow_listing_is_given_up_only_if_there_is_a_copy_to_use_instead(store, start):
    process, warnings = start(), []
    folder = process.fetch()

    def fetch_with_no_patience():
        return process.run(process.buckets.fetch_or_reuse(process.path(), warnings.append, 0))

    assert (fetch_with_no_patience(), len(warnings)) == (folder, 1)
    shutil.rmtree(folder.parent)
    assert files_in(fetch_with_no_patience())["1/model.py"] == b"one"
    assert len(warnings) == 1


def test_an_outage_is_reported_even_if_the_old_copy_needs_no_load(store, start):
    process, recorder = start(), Mock()
    entry = ModelEntry("m", [process.path()], models={"": object()})
    entry.stamps[None] = stamp(process.fetch())
    parts = {field.name: Mock() for field in fields(LoadRunner) if field.init}
    runner = LoadRunner(**parts | {"buckets": process.buckets, "recorder": recorder})
    runner.registry.entries = {"m": entry}
    store.list = MemoryStore().list

    process.run(runner.load("m"))

    (warning,) = recorder.report_alone.call_args.args
    assert (warning.code, warning.severity) == ("repository_unavailable", "warning")


def test_a_model_that_left_the_bucket_leaves_the_cache_once_it_has_stopped(store, start):
    process = start()
    link, folder = process.path(), process.fetch()
    store.memory.delete(["r/m/config.pbtxt", "r/m/1/model.py"])

    process.run(process.buckets.refresh())
    process.release(folder)
    assert (process.buckets.directories(), folder.exists()) == ([], True)

    process.release()
    assert not folder.exists()
    assert not link.is_symlink()


@pytest.mark.parametrize("listed", [[], ["other"]])
def test_a_listing_that_lacks_a_model_which_is_still_there_is_an_outage(store, start, listed):
    store.put({"other/1/model.py": b"x"})
    process = start()
    folder = process.fetch()
    process.release()
    store.listed_folders = listed

    assert process.names() == ["m", "other"]
    assert "lacks the model `m`, which is still there" in process.findings[0].message
    assert folder.exists()


def test_a_models_own_listing_that_is_wrongly_empty_is_an_outage(store, start):
    process = start()
    folder = process.fetch()
    store.list = MemoryStore().list

    assert process.fetch_or_reuse() == folder
    assert process.names() == ["m"]


def test_a_folder_that_outlasts_its_objects_is_no_model_until_it_has_some_again(store, start):
    """SeaweedFS lists such folders."""
    store.listed_folders = ["long-gone", "m"]
    process = start()
    process.run(process.buckets.drop_empty_folders())
    assert process.names() == ["m"]
    link = process.path()
    process.fetch()

    store.memory.delete(["r/m/config.pbtxt", "r/m/1/model.py"])
    assert process.run(process.buckets.models_to_load({link: False})) == []
    assert (process.names(), process.findings) == ([], [])

    store.put({"m/1/model.py": b"back"})
    assert process.names() == ["m"]


def test_a_cache_of_format_1_is_read(store, start, tmp_path):
    """The layout is written out here, so that a change to it needs a new format."""
    copy = tmp_path / "format-1/bucket-2eb979d0ac22/copies/m/0123abcd"
    (copy / "m/1").mkdir(parents=True)
    manifest = {}
    for meta in store.memory.list().collect():
        path, secs = meta["path"].removeprefix("r/m/"), int(meta["last_modified"].timestamp())
        manifest[path] = [meta["size"], secs, meta["e_tag"]]
        (copy / "m" / path).write_bytes(store.memory.get(meta["path"]).bytes())
        os.utime(copy / "m" / path, (secs, secs))
    (copy / ".manifest.json").write_text(json.dumps(manifest))
    (copy.parents[2] / "models").mkdir()
    (copy.parents[2] / "models/m").symlink_to("../copies/m/0123abcd/m")

    assert start().fetch() == copy / "m"
    assert store.reads == []


def test_tune_does_not_write_into_the_cache(start):
    process = start()
    folder = process.fetch()

    with pytest.raises(ReplayError, match="downloaded from s3://bucket/r"):
        write_configs({ConfigFile.read(process.path() / "config.pbtxt"): "tuned"})
    assert files_in(folder)["config.pbtxt"] == b"config"
