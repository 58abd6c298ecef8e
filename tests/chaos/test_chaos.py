from chaos.run import run


def test_a_short_run_loses_repeats_crosses_and_leaks_nothing(tmp_path):
    counts, failures = run(tmp_path, requests=4000, seed=1, requests_per_fault=250)
    assert not failures, "\n".join(failures)
    assert counts["right"] > 2000
    assert counts["kills"] and counts["reloads"] and counts["cancelled"]
