"""`clearspan doctor` with a vLLM that is installed elsewhere."""

import pytest

from e2e.doctor.support import NO_GPU, checks_of, statuses

from .support import CPU_VARIABLES, START_SECS, vllm_python


@pytest.mark.slow
def test_a_model_that_needs_no_download_recites_the_alphabet(tmp_path):
    flags = "--engine=vllm", f"--llm-env={vllm_python()}", f"--timeout-secs={START_SECS}"

    checks = checks_of(tmp_path, *flags, env=CPU_VARIABLES | NO_GPU)

    assert statuses(checks, "engines") == {"vllm": "ok", "vLLM on CPU": "ok"}
