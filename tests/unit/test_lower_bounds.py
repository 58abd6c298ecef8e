"""The lower bounds in pyproject.toml are the versions that CI really runs."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.needs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["onnx"]


@pytest.mark.parametrize("requirement", [*map(Requirement, DECLARED)], ids=lambda found: found.name)
def test_ci_pins_the_lower_bound(requirement):
    lines = (ROOT / ".ci/lowest.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    (pin,) = [pin for pin in pins if canonicalize_name(pin.name) == requirement.name]
    (bound,) = [
        clause.version for clause in requirement.specifier if clause.operator in (">=", "==")
    ]

    assert pin.specifier.contains(bound)
