"""Repositories on a real S3 server, in each control mode and through its failures."""

import json
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from clearspan.cli.app import app
from clearspan.cli.flags import read_flags
from harness.clients import json_tensor
from harness.launch import CLEARSPAN, HOST, free_port, isolated_environment
from harness.repository import NUMBERS, Model, ensemble, python_model, scale, step
from harness.s3_server import BUCKET, CREDENTIALS, KEY_ID, SECRET, S3Server
from harness.server import Server
from harness.util import TIMEOUT, ints, wait_until

POLL = ("--model-control-mode=poll", "--repository-poll-secs=1")
# It reads its file at every request, so it would notice if that changed or vanished.
READS_ITS_FILE = """
from pathlib import Path

class TritonPythonModel:
    def execute(self, requests):
        value = int(Path(__file__).with_name("value #1 é.txt").read_text())
        tensor = pb_utils.Tensor("OUT", np.int32([value]))
        return [pb_utils.InferenceResponse([tensor]) for _ in requests]
"""


def reader(value, name="reader"):
    return python_model(name, NUMBERS, READS_ITS_FILE, files={"1/value #1 é.txt": str(value)})


def chain(name, first, second):
    steps = step(first, {"IN": "IN"}, {"OUT": "x"}), step(second, {"IN": "x"}, {"OUT": "OUT"})
    return ensemble(name, NUMBERS, *steps)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs `clearspan check` in this process, which spares the start of an interpreter."""
    monkeypatch.chdir(tmp_path)

    def check(*arguments, env=CREDENTIALS):
        return CliRunner().invoke(app, ["check", *arguments], env=env)

    return check


def upload(s3, prefix, *models):
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            model.write(folder)
        s3.upload(folder, prefix)
    return s3.url(prefix)


def serve(directory, url, *flags, local=None, env=CREDENTIALS):
    return Server(directory, local, ("--model-repository", url, *flags), env=env)


def infer(server, model):
    body = {"inputs": [json_tensor("IN", ints([1]))]}
    return server.http.post(f"/v2/models/{model}/infer", json=body)


def answer(server, model):
    reply = infer(server, model)
    return reply.json()["outputs"][0]["data"][0] if reply.is_success else reply.text


def index(server):
    return {
        row["name"]: row.get("state") for row in server.http.post("/v2/repository/index").json()
    }


def load(server, model):
    return server.http.post(f"/v2/repository/models/{model}/load")


def events(server, name):
    return [event for event in server.log_events() if event["event"] == name]


def downloaded(server):
    return sorted(event["model"] for event in events(server, "download_finished"))


def run(directory, *arguments, env=CREDENTIALS):
    return subprocess.run(
        [CLEARSPAN, *arguments],
        cwd=directory,
        env=isolated_environment(directory) | env,
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT,
    )


def test_a_bucket_serves_beside_a_folder_and_a_restart_downloads_nothing(s3, tmp_path):
    url = upload(s3, "mixed/my models", scale("double", 2), chain("both", "double", "triple"))
    for folder in ("", "double/", "double/1/", "both/1/"):
        s3.put_folder_marker(f"mixed/my models/{folder}")
    file = tmp_path / "credentials.json"
    entries = {
        "": {"key_id": "wrong", "secret_key": "wrong"},
        s3.url("mixed"): {"key_id": KEY_ID, "secret_key": SECRET},
    }
    file.write_text(json.dumps({"s3": entries}))
    env = CREDENTIALS | {
        "AWS_SESSION_TOKEN": "of-another-account",
        "TRITON_CLOUD_CREDENTIAL_PATH": str(file),
        "TRITON_AWS_MOUNT_DIRECTORY": str(tmp_path / "mount"),
    }

    with serve(tmp_path, url, "--capture=all", local=[scale("triple", 3)], env=env) as server:
        assert answer(server, "both") == 6
        trace_id = infer(server, "double").headers["x-trace-id"]
    assert downloaded(server) == ["both", "double"]
    assert [path.is_dir() for path in tmp_path.glob("mount/*/*/models/both/1")] == [True]
    replayed = run(tmp_path, "replay", trace_id, "--state-dir=.clearspan", "--step=double")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr

    server.log_path.unlink()
    with serve(tmp_path, url, local=[], env=env) as server:
        assert answer(server, "both") == 6
    assert downloaded(server) == []


def test_explicit_mode_lists_every_model_and_downloads_only_those_that_load(s3, tmp_path):
    models = scale("double", 2), chain("twice", "double", "double"), scale("unused", 9)
    loops = chain("ping", "pong", "pong"), chain("pong", "ping", "ping")
    url = upload(s3, "explicit", *models, *loops, Model("typo", "echo.py", "max_batch_sise: 1"))

    with serve(tmp_path, url, "--model-control-mode=explicit") as server:
        upload(s3, "explicit", scale("late", 5))
        assert set(index(server)) == {"double", "twice", "unused", "ping", "pong", "typo", "late"}
        assert load(server, "twice").is_success
        assert answer(server, "twice") == 4
        assert downloaded(server) == ["double", "twice"]

        upload(s3, "explicit", scale("double", 3))
        assert load(server, "double").is_success
        assert answer(server, "twice") == 9
        where = load(server, "typo").json()["context"]["where"]
        assert where == f"s3://{BUCKET}/explicit/typo/config.pbtxt:3"
        assert "`ping`" in load(server, "ping").json()["error"]
        assert server.findings("ensemble_cycle")


def test_polling_follows_the_bucket_and_outlasts_an_outage(tmp_path):
    (tmp_path / "other").mkdir()
    cache = f"--model-cache-dir={tmp_path / 'cache'}"

    def copies(model):
        return len(list(tmp_path.glob(f"cache/*/*/copies/{model}/*/{model}")))

    with S3Server(tmp_path / "s3") as s3:
        url = upload(s3, "models", reader(1), scale("leaving", 2))
        with serve(tmp_path, url, cache, *POLL, local=[]) as server:
            with serve(tmp_path / "other", url, cache, "--model-control-mode=explicit") as other:
                assert load(other, "reader").is_success
                s3.store.put("models/reader/1/value #1 é.txt", b"2")
                s3.delete("models/leaving")
                wait_until(lambda: answer(server, "reader") == 2, "the new file is served")
                wait_until(lambda: not copies("leaving"), "the deleted model leaves the cache")
                assert not server.model_ready("leaving")
                assert (answer(other, "reader"), copies("reader")) == (1, 2)
                assert downloaded(other) == []

            s3.kill()
            found = wait_until(lambda: server.findings("repository_unavailable"), "a finding")
            assert "refuses connections" in found[0]["message"]
            scale("local", 7).write(server.repository)
            wait_until(lambda: answer(server, "local") == 7, "local folders are still polled")
            assert answer(server, "reader") == 2
            assert server.http.get("/v2/health/ready").is_success

            s3.start()
            s3.store.put("models/reader/1/value #1 é.txt", b"3")
            wait_until(lambda: answer(server, "reader") == 3, "polling has recovered")
            wait_until(lambda: copies("reader") == 1, "the old copies are pruned")
            assert events(server, "repository_recovered")
    assert SECRET not in server.log()


def test_on_demand_mode_downloads_at_the_first_request_and_uses_its_copy_in_an_outage(tmp_path):
    with S3Server(tmp_path / "s3") as s3:
        url = upload(s3, "models", reader(1), reader(2, "never"))
        with serve(tmp_path, url, "--model-control-mode=on-demand") as server:
            assert set(index(server)) == {"reader", "never"}
            upload(s3, "models", scale("late", 5))
            with ThreadPoolExecutor(4) as pool:
                answers = pool.map(answer, [server] * 4, ["reader"] * 3 + ["late"])
                assert list(answers) == [1, 1, 1, 5]
            assert downloaded(server) == ["late", "reader"]

            s3.process.send_signal(signal.SIGSTOP)  # A store that hangs must not hang the index.
            assert set(index(server)) == {"reader", "never", "late"}
            assert server.http.post("/v2/repository/models/reader/unload").is_success
            verdict = server.cli("why", infer(server, "reader").headers["x-span-id"], "--json")
            load_trace = server.trace(json.loads(verdict.stdout)["cold_start"]["load_span_id"])
            assert "did not list it within 3 s" in load_trace["findings"][0]["message"]
            assert "fetched" in [event["name"] for event in load_trace["spans"][0]["events"]]
            s3.kill()
            assert infer(server, "unlisted").json()["code"] == "repository_unavailable"
            assert server.http.post("/v2/repository/models/reader/unload").is_success
            assert answer(server, "reader") == 1
            refused = infer(server, "never")
            assert refused.status_code == 503
            assert f"s3://{BUCKET}/models/never cannot be read" in refused.json()["error"]
            # A load request is a deploy, which must not report success with the old files.
            assert load(server, "reader").json()["code"] == "repository_unavailable"
            assert load(server, "unlisted").json()["code"] == "repository_unavailable"
            assert answer(server, "reader") == 1


def test_on_demand_mode_waits_for_a_slow_listing_before_it_calls_a_model_unknown(s3, tmp_path):
    url = upload(s3, "slow", scale("double", 2))
    with serve(tmp_path, url, "--model-control-mode=on-demand") as server:
        upload(s3, "slow", scale("late", 5))
        with ThreadPoolExecutor(1) as pool:
            s3.process.send_signal(signal.SIGSTOP)
            try:
                late = pool.submit(answer, server, "late")
                # Each index gives up on the listing, and so takes as long as the request's scan.
                assert [set(index(server)) for _ in range(2)] == [{"double"}] * 2
            finally:
                s3.process.send_signal(signal.SIGCONT)
            assert late.result() == 5
        assert infer(server, "absent").status_code == 404


def test_check_reads_every_page_of_a_listing_and_points_at_urls(s3, tmp_path):
    # The config's key sorts after these, so it is on the second page of 1,000.
    upload(s3, "check", Model("many", "echo.py", NUMBERS + "max_batch_sise: 1"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: s3.store.put(f"check/many/a/{n}", b"x"), range(1001)))
    upload(s3, "check", chain("both", "triple", "triple"))
    scale("triple", 3).write(tmp_path / "local")

    result = run(tmp_path, "check", s3.url("check"), "local", "--json")

    assert result.returncode == 1, result.stderr
    places = [finding["context"]["where"] for finding in json.loads(result.stdout)["findings"]]
    assert places == [f"s3://{BUCKET}/check/many/config.pbtxt:5"]
    assert f"Downloading s3://{BUCKET}/check/many" in result.stderr
    assert len(list(tmp_path.glob(".clearspan/model-cache/*/*/models/many/a/*"))) == 1001


def test_check_names_each_mistake(s3, tmp_path, check):
    url = upload(s3, "mistakes", scale("double", 2))
    s3.put_raw("odd/m/1/a%0Ab", b"x")
    s3.put_folder_marker("empty/")
    Path(tmp_path, "file").touch()
    wrong_secret = CREDENTIALS | {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"}
    cases = {
        "(403 SignatureDoesNotMatch); check AWS_ACCESS_KEY_ID": ([url], wrong_secret),
        "has no bucket `absent`": ([f"s3://{s3.address}/absent"], CREDENTIALS),
        "there is no object under that prefix": ([s3.url("mistake")], CREDENTIALS),
        "holds no models": ([s3.url("empty")], CREDENTIALS),
        f"one model's folder, not a repository; give {url}.": ([f"{url}/double/"], CREDENTIALS),
        r"the key `odd/m/1/a\nb`": ([s3.url("odd")], CREDENTIALS),
        "does not speak TLS": ([url.replace("s3://", "s3://https://")], CREDENTIALS),
        "cannot be written (Not a directory)": ([url, "--model-cache-dir=file"], CREDENTIALS),
    }

    for expected, (arguments, env) in cases.items():
        result = check(*arguments, env=env)
        assert (result.exit_code, expected in result.stderr) == (2, True), result.output
        assert SECRET not in result.output


def test_https_needs_a_trusted_certificate(tmp_path, check):
    with S3Server(tmp_path / "s3", tls=True) as s3:
        url = upload(s3, "models", scale("double", 2))
        assert url.startswith("s3://https://")

        assert "a certificate that is not trusted" in check(url).stderr
        trusting = CREDENTIALS | {"SSL_CERT_FILE": str(s3.authority)}
        assert "Checked 1 model: no faults" in check(url, env=trusting).stdout


def test_a_version_that_is_unchanged_goes_on_running_from_its_old_copy(s3, tmp_path):
    def model(*values):
        code = reader(0).files["1/model.py"]
        files = {f"{n}/model.py": code for n in values}
        files |= {f"{n}/value #1 é.txt": str(n) for n in values}
        return Model("reader", "echo.py", NUMBERS + "version_policy { all {} }", (), files)

    with serve(tmp_path, upload(s3, "versions", model(1)), *POLL) as server:
        (first,) = tmp_path.glob(".clearspan/model-cache/*/*/copies/reader/*/reader")
        for version in (2, 3):
            for name, text in model(version).files.items():
                s3.store.put(f"versions/reader/{name}", text.encode())
            wait_until(lambda n=version: answer(server, "reader") == n, "the new version serves")
        assert (answer(server, "reader/versions/1"), first.exists()) == (1, True)

        s3.delete("versions/reader/1")
        wait_until(lambda: not first.exists(), "the copy that version 1 ran from is pruned")
        assert answer(server, "reader") == 3


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([f"s3://{HOST}:9/bucket", "--reload"], "use --model-control-mode poll"),
        ([f"s3://{KEY_ID}:{SECRET}@{HOST}:9/bucket"], "not in the URL"),
    ],
)
def test_flags_that_cannot_work_with_a_url_are_refused(flags, advice, capsys):
    with pytest.raises(SystemExit):
        read_flags(["--model-repository", *flags], {})

    message = capsys.readouterr().err
    assert advice in message
    assert SECRET not in message


@pytest.mark.parametrize("command", ["tune --model=m", "replay 1234", "make-test 1234"])
def test_commands_that_take_only_a_folder_say_what_to_do_about_a_url(command):
    url = f"s3://{KEY_ID}:{SECRET}@{HOST}:9/bucket"

    result = CliRunner().invoke(app, [*command.split(), "--model-repository", url])

    assert result.exit_code == 2
    assert "it takes a folder, and not a URL" in result.output
    assert SECRET not in result.output


def test_a_server_that_cannot_list_its_repository_stops_and_says_why(tmp_path):
    address = f"{HOST}:{free_port()}"

    result = run(tmp_path, "serve", "--model-repository", f"s3://{address}/bucket/models")

    assert result.returncode == 1
    assert f"the server at http://{address} refuses connections" in result.stderr
    assert "Traceback" not in result.stderr
