"""A class name means one thing, so that a search for it finds one definition."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Triton chose the names of its Python API, and of the class that every Python model defines.
TRITONS_NAMES = ("/python/pb_utils/_tensor.py", "/demo/models/", "/demo/deployable/")


def test_no_class_name_is_used_for_two_things():
    files_by_name = defaultdict(list)
    for file in (*ROOT.glob("gateway/**/*.py"), *ROOT.glob("engines/**/*.py")):
        if not any(part in file.as_posix() for part in TRITONS_NAMES):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ClassDef):
                    files_by_name[node.name.lstrip("_")].append(str(file.relative_to(ROOT)))

    assert len(files_by_name) > 100
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
