"""A forked worker is like one that was spawned, and its template is expendable."""

import json
import os
import signal

import psutil
import pytest

from harness import Client, Server, inp, ints, out, python_model, rejected, wait_until

SOURCE = """
import json, os, random, signal, subprocess, sys, threading, time

def describe():
    masks = [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn"))]
    listing = subprocess.run(["ls", "/proc/self/fd"], close_fds=False, capture_output=True)
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    kinds = [os.readlink(link).split(":")[0] for link in links if os.path.islink(link)]
    return {
        "descriptors": sorted(kind for kind in kinds if not kind.startswith("/proc/")),
        "inherited": listing.stdout.decode(),
        "leads": os.getpid() == os.getsid(0) == os.getpgrp() == threading.main_thread().native_id,
        "signals": [masks, [callable(signal.getsignal(n)) for n in signal.valid_signals()]],
        "name": open("/proc/self/comm").read(),
        "argv": sys.argv,
        "path": [entry for entry in sys.path if "repository" not in entry],
        "variables": sorted(os.environ),
        "product": float((np.ones((300, 300)) @ np.ones((300, 300))).sum()),
    }

class TritonPythonModel:
    def initialize(self, args):
        self.facts = describe()
        os.environ[f"SET_BY_{args['model_name']}"] = "1"

    def execute(self, requests):
        action = requests[0].inputs()[0].as_numpy()[0]
        if action == 1:
            os._exit(7)
        if action == 2:
            os.write(1, b"written to the descriptor\\n")
        reply = {"facts": self.facts, "pid": os.getpid(), "hash": hash("text")}
        reply["random"] = [random.random(), np.random.random()]
        text = np.array([json.dumps(reply).encode()], object)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", text)])]
"""
TENSORS = inp("IN", "INT32", [1]) + out("OUT", "STRING", [1])
MODELS = [python_model(name, TENSORS, SOURCE) for name in "ab"]
FLAGS = ["--model-control-mode=explicit", "--load-model=*"]
EXIT, WRITE = 1, 2


def ask(server, model, action=0):
    return json.loads(Client(server, "http").infer(model, {"IN": ints([action])})["OUT"][0])


def reload(server, model):
    for action in ("unload", "load"):
        server.http.post(f"/v2/repository/models/{model}/{action}").raise_for_status()


def children(server):
    return psutil.Process(server.process.pid).children()


def templates(server):
    try:
        return [child for child in children(server) if child.name() == "worker-template"]
    except psutil.NoSuchProcess:  # A dead child was reaped after it had been listed.
        return templates(server)


def logged(server, event):
    return [line for line in server.log_events() if line["event"] == event]


def with_sitecustomize(directory, source):
    """Return the variables under which workers and their template first run `source`."""
    folder = directory / "site"
    folder.mkdir()
    guarded = f'import sys\nif sys.orig_argv[1].endswith("launch.py"):\n    {source}\n'
    (folder / "sitecustomize.py").write_text(guarded)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def test_a_fork_has_the_descriptors_signals_and_variables_of_a_spawned_worker(server, tmp_path):
    with Server(tmp_path, MODELS, ["--worker-start-method=spawn"]) as spawning:
        spawned = ask(spawning, "a")["facts"]
        assert not templates(spawning)
    reload(server, "b")  # By now the other model has changed its own environment.

    assert spawned["leads"]
    assert ask(server, "a")["facts"] == ask(server, "b")["facts"] == spawned
    assert ask(server, "a")["hash"] == ask(server, "b")["hash"]  # So they were forked.


def test_each_fork_has_its_own_random_numbers_even_if_the_template_has_drawn_some(tmp_path):
    env = with_sitecustomize(tmp_path, "import numpy.random, random; numpy.random.random()")
    with Server(tmp_path, MODELS, env=env) as server:
        assert templates(server)
        assert len({*ask(server, "a")["random"], *ask(server, "b")["random"]}) == 4


def test_what_a_fork_writes_to_its_descriptors_is_logged_under_its_model(server):
    ask(server, "b", WRITE)
    (line,) = wait_until(lambda: logged(server, "model_output"), "the line is logged")
    assert (line["model"], line["text"]) == ("b", "written to the descriptor")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_a_lost_template_is_replaced_and_its_workers_are_unharmed(server, number):
    (template,), bystander = templates(server), ask(server, "b")["pid"]
    template.send_signal(number)

    with rejected(naming="exited with status 7"):
        ask(server, "a", EXIT)

    replacement = ask(server, "a")["pid"]
    assert ask(server, "b")["pid"] == bystander
    (new,) = templates(server)
    assert new != template
    assert {child.pid for child in children(server)} == {new.pid, replacement, bystander}


def test_a_dead_template_is_reaped_and_replaced_before_a_worker_needs_it(server):
    (template,) = templates(server)
    template.kill()
    wait_until(lambda: templates(server) not in ([], [template]), "there is a new template")
    assert len(children(server)) == 3


def test_a_package_that_is_installed_later_reaches_the_next_worker(tmp_path):
    env = with_sitecustomize(tmp_path, "pass")
    with Server(tmp_path, MODELS, FLAGS, env=env) as server:
        # A `.pth` file and a new numpy are like this file in that only a new Python sees them.
        (tmp_path / "new.py").write_text("import os\nos.environ['INSTALLED'] = '1'\n")
        (tmp_path / "new.py").replace(tmp_path / "site/sitecustomize.py")
        reload(server, "a")
        assert "INSTALLED" in ask(server, "a")["facts"]["variables"]
        assert len(templates(server)) == 1


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import _thread, time; _thread.start_new_thread(time.sleep, (600,))", "a thread"),
        ("import threading, time; threading.Timer(600, print).start()", "a thread"),
        ("kept = open(__file__)", "a file"),
    ],
    ids=["native thread", "thread", "file"],
)
def test_workers_are_spawned_if_start_up_code_makes_forking_unsafe(tmp_path, source, why):
    with Server(tmp_path, MODELS, env=with_sitecustomize(tmp_path, source)) as server:
        assert ask(server, "a")["facts"]["leads"]
        assert not templates(server)
        (warning,) = logged(server, "template_unusable")
        assert why in warning["why"]


def test_the_template_and_its_forks_die_with_the_gateway_even_if_stopped(tmp_path):
    with Server(tmp_path, MODELS) as server:
        family = children(server)
        assert len(family) == 3
        for process in family:
            process.suspend()
        server.process.kill()

        def has_ended(process):
            try:
                return process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(lambda: all(map(has_ended, family)), "they have all ended")
