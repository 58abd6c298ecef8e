"""The tests that examples/chat comes with. tests/e2e/llm runs the example itself, on vLLM."""

import shutil

from harness import examples
from harness.needs import ROOT


def test_its_own_tests_pass(tmp_path):
    examples.assert_own_tests_pass(shutil.copytree(ROOT / "examples/chat", tmp_path / "chat"))
