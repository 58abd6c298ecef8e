"""Where a Python model's code may be, and what it can import."""

from harness import NUMBERS, Client, Model, Server, ints, python_model

MULTIPLIES = """
{imports}

class TritonPythonModel:
    def execute(self, requests):
        values = requests[0].inputs()[0].as_numpy() * FACTOR
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])]
"""


def answers(directory, models):
    with Server(directory, models) as server, Client(server, "http") as client:
        return [client.infer(model.name, {"IN": ints([1])})["OUT"].item() for model in models]


def test_a_model_imports_modules_and_packages_from_the_working_directory(tmp_path):
    (tmp_path / "rates.py").write_text("FACTOR = 2\n")
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/prices.py").write_text("FACTOR = 3\n")
    models = [
        python_model(name, NUMBERS, MULTIPLIES.format(imports=f"from {module} import FACTOR"))
        for name, module in [("module", "rates"), ("package", "shop.prices")]
    ]

    assert answers(tmp_path, models) == [2, 3]


def test_a_scratch_file_named_like_the_version_is_not_taken_for_its_folder(tmp_path):
    (tmp_path / "1.py").write_text("raise RuntimeError('the scratch file ran')\n")
    imports = "import triton_python_backend_utils as pb_utils\nfrom .rates import FACTOR"
    files = {"1/model.py": MULTIPLIES.format(imports=imports), "1/rates.py": "FACTOR = 5\n"}

    assert answers(tmp_path, [Model("versioned", "echo.py", NUMBERS, files=files)]) == [5]


def test_a_package_comes_before_the_model_file_beside_it(tmp_path):
    imports = "import triton_python_backend_utils as pb_utils\nfrom .rates import FACTOR"
    files = {
        "1/model.py": "",
        "1/model/__init__.py": "from .code import TritonPythonModel\n",
        "1/model/code.py": MULTIPLIES.format(imports=imports),
        "1/model/rates.py": "FACTOR = 4\n",
    }

    assert answers(tmp_path, [Model("packaged", "echo.py", NUMBERS, files=files)]) == [4]
