"""A remote model may point at a server that loads on demand."""

import pytest

from clearspan.kserve import COLD_IS_READY
from harness import NUMBERS, Client, Server, python_model, wait_until
from harness.remotes import remote

from .models import ON_DEMAND, doubler, load_count, post, wait_loaded


@pytest.mark.parametrize("frontends", [0, 2])
def test_a_cold_endpoint_gets_requests_unless_its_load_has_just_failed(tmp_path, frontends):
    models = [doubler("lazy"), python_model("broken", NUMBERS, "raise RuntimeError")]
    flags = [*ON_DEMAND, "--idle-unload-secs=1", f"--frontends={frontends}"]
    with Server(tmp_path / "far", models, flags) as far, Client(far, "grpc") as client:
        remotes = [remote(name, [far], NUMBERS) for name in ("lazy", "broken")]
        with Server(tmp_path / "near", remotes) as near:
            for _ in range(2):
                wait_loaded(far)
                assert not client.raw.is_model_ready("lazy")
                assert post(near, "lazy").json()["outputs"][0]["data"] == [2]
            assert load_count(far, "lazy") == 2
            assert near.model_ready("lazy")

            assert "RuntimeError" in post(near, "broken").json()["error"]
            wait_until(lambda: not near.model_ready("broken"), "the endpoint counts as down")


def test_a_cold_model_counts_as_ready_again_once_a_load_request_has_mended_it(tmp_path):
    broken = python_model("mended", NUMBERS, "raise RuntimeError")
    with Server(tmp_path / "far", [broken], ON_DEMAND) as far, Client(far, "grpc") as client:
        assert not post(far, "mended").is_success
        doubler("mended").write(far.repository)
        for action in ("load", "unload"):
            assert far.http.post(f"/v2/repository/models/mended/{action}").is_success

        assert client.raw.is_model_ready("mended", headers={COLD_IS_READY: "1"})
