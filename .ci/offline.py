"""Runs the GPU tests and the benchmarks on a host that has Python 3.12 and PyTorch, but no network.

    python3 .ci/offline.py pack               # with a network; `make gpu-pack` runs this
    python3 .ci/offline.py run pytest -m gpu  # on that host, with the Python that has PyTorch

The pack has the wheels of clearspan's dependencies and of its `test` extra, at the versions of
constraints.txt. `run` installs them and this checkout into .venv-offline, which also sees the
host's packages, and then runs a command there. This file uses only the standard library.
"""

import argparse
import io
import os
import re
import shutil
import site
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACK = ROOT / "dist/gpu-pack/wheels.tar.xz"
VENV = ROOT / ".venv-offline"
MAX_PACK_BYTES = 60 << 20
HOST_PYTHON = "3.12"
# pip takes each tag literally, so this lists every glibc up to 2.28.
HOST_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 29))]
# The GPU build is far too large, and the CPU build would hide one that the host has.
LEFT_TO_THE_HOST = {"onnxruntime"}
PIP = ("-m", "pip", "--disable-pip-version-check", "--quiet")
PINNED = ("--constraint", ROOT / "constraints.txt")


def requirements(pyproject):
    """Return what clearspan and its tests need, given the text of pyproject.toml."""
    project = tomllib.loads(pyproject)["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["test"]
    return [each for each in declared if re.match(r"[\w.-]+", each)[0] not in LEFT_TO_THE_HOST]


def pack():
    pyproject = (ROOT / "pyproject.toml").read_text()
    # Hatchling asks for `editables` only once an editable install has begun.
    builders = [*tomllib.loads(pyproject)["build-system"]["requires"], "editables"]
    platforms = [f"--platform={platform}" for platform in HOST_PLATFORMS]
    target = ["--only-binary=:all:", f"--python-version={HOST_PYTHON}", *platforms]
    PACK.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        wanted = [*requirements(pyproject), *builders]
        run_pip("download", *target, *PINNED, "--dest", folder, *wanted)
        wheels = sorted(Path(folder).glob("*.whl"))
        write_pack(wheels, PACK, MAX_PACK_BYTES)
    print(f"{PACK.relative_to(ROOT)}: {len(wheels)} wheels, {PACK.stat().st_size / 2**20:.1f} MiB")


def write_pack(wheels, file, max_bytes):
    """Write the wheels as one archive, or exit and write nothing if it is too large."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=2) as archive:
        for wheel in wheels:
            member, content = tarfile.TarInfo(wheel.name), uncompressed(wheel)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    if packed.tell() >= max_bytes:
        largest = sorted(wheels, key=lambda wheel: -wheel.stat().st_size)[:5]
        sys.exit(
            f"the pack takes {packed.tell() / 2**20:.1f} MiB, and must be under "
            f"{max_bytes / 2**20:g} MiB; its largest wheels are "
            + ", ".join(wheel.name.partition("-")[0] for wheel in largest)
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(packed.getvalue())


def uncompressed(wheel):
    """Return a wheel with the same files and no compression, so that xz can do better than zip."""
    result = io.BytesIO()
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(result, "w") as new:
        for member in old.infolist():
            new.writestr(member, old.read(member), zipfile.ZIP_STORED)
    return result.getvalue()


def install():
    """Make the virtualenv, unless this Python has made it here from the same files."""
    version = "{}.{}".format(*sys.version_info)
    if version != HOST_PYTHON:
        sys.exit(f"the pack is for Python {HOST_PYTHON}, but {sys.executable} is {version}")
    if not PACK.exists():
        sys.exit(f"{PACK} is missing: run `make gpu-pack` where there is a network, and copy it")
    sources = (PACK, ROOT / "pyproject.toml", ROOT / "constraints.txt")
    # A copy to the host may not keep the files' times, so their contents are compared.
    origin = repr([sys.prefix, str(ROOT), *(zlib.crc32(file.read_bytes()) for file in sources)])
    stamp = VENV / ".installed"
    if stamp.exists() and stamp.read_text() == origin:
        return
    print(f"Installing clearspan from the pack into {VENV.name}", file=sys.stderr)
    # Some systems' Python lacks `ensurepip`, so the host's own pip does the installing.
    venv.create(VENV, clear=True, symlinks=True)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(PACK) as archive:
            archive.extractall(folder, filter="data")
        wanted = ["--editable", ROOT, *requirements((ROOT / "pyproject.toml").read_text())]
        offline = ["--isolated", "--no-index", "--find-links", folder]
        run_pip("--python", VENV, "install", *offline, *PINNED, *wanted)
    # `--system-site-packages` would not do, because the host's PyTorch may be in a virtualenv.
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    lines = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    # Python reads these files in order of name, and this checkout must come before the host's.
    (VENV / f"lib/python{HOST_PYTHON}/site-packages/zz_host.pth").write_text(lines)
    stamp.write_text(origin)


def run_pip(*arguments):
    if status := subprocess.run([sys.executable, *PIP, *arguments], check=False).returncode:
        sys.exit(status)


def run(command):
    install()
    os.environ["PATH"] = os.pathsep.join((str(VENV / "bin"), os.environ["PATH"]))
    # Without bytecode, every server and worker that a test starts compiles its imports again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not shutil.which(command[0]):
        sys.exit(f"there is no program `{command[0]}` in {VENV.name} or on PATH")
    os.execvp(command[0], command)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("pack", help="download the wheels, and write the pack")
    runner = actions.add_parser("run", help="install from the pack, and run a command")
    runner.add_argument("program")
    runner.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.action == "pack":
        pack()
    else:
        run([options.program, *options.arguments])


if __name__ == "__main__":
    main()
