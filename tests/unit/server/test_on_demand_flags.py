"""The flags of on-demand mode."""

import pytest

from clearspan.cli.flags import read_flags

REPOSITORY = ["--model-repository", "models"]


def test_on_demand_mode_takes_its_limits_and_models_to_keep():
    flags = ["--model-control-mode=on-demand", "--idle-unload-secs=0", "--load-model=a"]

    settings, _ = read_flags([*REPOSITORY, *flags], {"CLEARSPAN_MAX_MODEL_MEMORY_BYTES": "2GiB"})

    assert (settings.idle_unload_secs, settings.max_model_memory_bytes) == (0, 2 << 30)
    assert settings.loads_on_demand and settings.load_model == ("a",)


@pytest.mark.parametrize("flag", ["--idle-unload-secs", "--max-model-memory-bytes"])
def test_its_limits_are_refused_in_another_mode(flag, capsys):
    with pytest.raises(SystemExit):
        read_flags([*REPOSITORY, "--model-control-mode=explicit", f"{flag}=60"], {})

    assert f"{flag} needs --model-control-mode on-demand" in capsys.readouterr().err
