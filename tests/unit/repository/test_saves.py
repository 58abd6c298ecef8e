"""Which changes to a model's files reload it."""

import itertools

import pytest

from clearspan.repository.saves import RecentActivity, SaveTracker
from clearspan.repository.watched_files import FileState, forget_code_changed_since, take_snapshot

IDLE = RecentActivity()
LOADING = RecentActivity(is_loading=True)
WRITING = RecentActivity(has_written=True)
FAILED = RecentActivity(has_failed=True)


class Folder:
    """A model's files, and a tracker that scans them."""

    def __init__(self, *names):
        self.clock = itertools.count(1)
        self.files = {name: FileState() for name in ("config.pbtxt", "1/model.py", *names)}
        self.tracker = SaveTracker(dict(self.files))
        self.given_up = []

    def scan(self, activity=IDLE, write=(), remove=()):
        self.files |= {name: FileState(changed_ns=next(self.clock)) for name in write}
        self.files = {name: state for name, state in self.files.items() if name not in remove}
        saves = self.tracker.observe(dict(self.files), activity)
        self.given_up += saves.given_up
        return saves.saved

    def save(self, name, activity=IDLE, then=IDLE):
        """Write a file during `activity`, and return what the scans up to its rest report."""
        return self.scan(activity, write=[name]) + self.scan(then)

    def reloads_until_quiet(self, names, activity, then=IDLE):
        """Count the reloads of a model that writes the next of `names` after each."""
        return next(n for n in range(100) if not self.save(next(names), activity, then))


def test_a_save_counts_once_all_its_files_are_at_rest():
    folder = Folder()
    assert folder.scan(write=["1/model.py"]) == []
    assert folder.scan(write=["1/weights.bin"]) == []
    assert folder.scan(write=["1/weights.bin"]) == []
    assert folder.scan() == ["1/model.py", "1/weights.bin"]
    assert folder.scan() == []


def test_a_file_that_comes_and_goes_is_no_save_but_a_removal_is():
    folder = Folder("1/helper.py")
    folder.scan(write=["1/sedX7a2kq"])
    assert folder.scan(remove=["1/sedX7a2kq"]) + folder.scan() == []
    assert folder.scan(remove=["1/helper.py"]) + folder.scan() == ["1/helper.py"]


@pytest.mark.parametrize("name", ["1/model.py", "config.pbtxt", "1/helper.py"])
def test_an_editor_that_saves_during_every_load_is_always_followed(name):
    folder = Folder("1/helper.py")
    assert folder.save(name, WRITING, WRITING) == [name]
    assert [folder.save(name, LOADING, LOADING) for _ in range(50)] == [[name]] * 50


def test_code_that_is_saved_between_a_load_and_the_first_scan_counts():
    files = {
        "1/model.py": FileState(changed_ns=1),
        "1/helper.py": FileState(changed_ns=3),
        "1/cache.bin": FileState(changed_ns=3),
    }
    tracker = SaveTracker(forget_code_changed_since(files, 2))
    assert tracker.observe(files, RecentActivity(load_ended_ns=4)).saved == []
    assert tracker.observe(files, IDLE).saved == ["1/helper.py"]


def test_data_that_is_saved_during_a_reload_is_loaded_after_it():
    folder = Folder("labels.txt")
    assert folder.save("labels.txt") == ["labels.txt"]
    assert folder.save("labels.txt", LOADING, LOADING) == []
    assert folder.scan() == ["labels.txt"]


@pytest.mark.parametrize("activity", [LOADING, WRITING])
def test_a_file_that_the_model_makes_never_reloads_it(activity):
    folder = Folder()
    for _ in range(3):
        assert folder.save("1/cache.bin", activity) == []
        assert folder.save("1/model.py") == ["1/model.py"]
    assert folder.given_up == []


def test_a_file_that_the_first_load_rewrites_is_the_models():
    folder = Folder("1/cache.bin")
    assert folder.scan(RecentActivity(load_ended_ns=2), write=["1/cache.bin"]) + folder.scan() == []


def test_a_save_just_after_the_first_load_is_not():
    folder = Folder("labels.txt")
    just_loaded = RecentActivity(load_ended_ns=1, has_written=True)
    assert folder.save("labels.txt", just_loaded) == ["labels.txt"]


@pytest.mark.parametrize(
    ("name", "activity"), [("stats.json", WRITING), ("1/generated.py", LOADING)]
)
def test_an_old_file_that_the_model_rewrites_is_given_up_until_a_person_saves_it(name, activity):
    folder = Folder(name)
    assert folder.reloads_until_quiet(itertools.repeat(name), activity) == 3
    assert folder.save(name, activity) == []
    assert folder.given_up == [name]
    assert folder.save(name) == [name]


def test_a_failing_model_that_leaves_a_new_file_each_time_stops_being_tried():
    names = (f"crash-{number}.txt" for number in itertools.count())
    assert Folder().reloads_until_quiet(names, LOADING, FAILED) == 3


def test_a_file_that_never_rests_delays_no_save():
    folder = Folder()
    folder.scan(WRITING, write=["beat", "1/model.py"])
    assert folder.scan(WRITING, write=["beat"]) == ["1/model.py"]


def test_a_snapshot_has_versions_and_no_editors_files(tmp_path):
    scratch = [".model.py.swp", "model.py~", "#model.py#", ".#model.py", "4913", "model.py.bak"]
    scratch += ["model.py___jb_tmp___", "model.py.tmp.41.17", "run.log", "__pycache__/model.pyc"]
    (tmp_path / "1/__pycache__").mkdir(parents=True)
    (tmp_path / "2").mkdir()
    for name in ("model.py", "prompt.tmpl", "catalog", *scratch):
        (tmp_path / "1" / name).write_text("")

    assert set(take_snapshot([tmp_path], {})) == {
        *("1/", "2/"),
        *("1/model.py", "1/prompt.tmpl", "1/catalog"),
    }


def test_a_snapshot_tells_two_quick_saves_apart_by_their_contents(tmp_path):
    """Where the file system's clock is coarse, nothing else differs."""
    checksums = set()
    for text in ("FACTOR = 2", "FACTOR = 3"):
        (tmp_path / "helper.py").write_text(text)
        checksums.add(take_snapshot([tmp_path], {})["helper.py"].checksum)
    assert len(checksums) == 2


def test_data_is_not_watched_in_a_folder_that_is_no_model(tmp_path):
    """A state folder inside the repository would otherwise be loaded, and fail, without end."""
    for name in ("traces.sqlite", "model.py"):
        (tmp_path / name).write_text("")

    assert set(take_snapshot([tmp_path], {})) == {"model.py"}
