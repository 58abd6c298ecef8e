"""Builds and runs container images, with no daemon and no registry. It needs root, on Debian.

debootstrap makes the base, buildah builds on it, and bubblewrap runs the result as the chart would:
as the image's user, with no capabilities, a read-only root, and a network of its own.
"""

import json
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from .launch import NO_TELEMETRY
from .needs import ROOT, program
from .util import TIMEOUT, wait_until

SUITE = "bookworm"
BUILD_TIMEOUT = 1800


def _output(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=BUILD_TIMEOUT)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


class Builder:
    """Keeps its images in `directory`, and nowhere else."""

    def __init__(self, directory):
        self._directory = directory
        store = (f"--root={directory}/store", f"--runroot={directory}/run", "--storage-driver=vfs")
        self._buildah = (program("buildah"), *store)

    def make_base(self):
        """Make the image `base`: Debian with Python, which uses this machine's package mirrors."""
        root = self._directory / "debian"
        mirrors = _output(
            "apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian", "Origin: Debian"
        )
        assert mirrors, "apt knows no Debian mirror; run `apt-get update`"
        # debootstrap's mounts end with this namespace, even if it fails halfway.
        _output(
            *("unshare", "--mount", program("debootstrap"), "--variant=minbase"),
            *("--include=python3,python3-venv,ca-certificates", SUITE, root, mirrors.split()[0]),
        )
        shutil.rmtree(root / "var/cache/apt/archives")
        (root / "etc/apt/apt.conf.d/99machine").write_text(_output("apt-config", "dump", "Acquire"))
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/ssl/machine.crt")
        pip_settings = _output(sys.executable, "-m", "pip", "config", "list")
        index = re.findall(r"^\S+\.index-url='(.+)'$", pip_settings, re.MULTILINE)[:1]
        lines = ["[global]", "cert = /etc/ssl/machine.crt", *(f"index-url = {u}" for u in index)]
        (root / "etc/pip.conf").write_text("\n".join(lines))

        container = _output(*self._buildah, "from", "scratch")
        _output(*self._buildah, "copy", container, root, "/")
        path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        _output(*self._buildah, "config", f"--env={path}", container)
        _output(*self._buildah, "commit", "--rm", container, "base")

    def build(self, dockerfile, **arguments):
        name = dockerfile.lower()
        _output(
            *(*self._buildah, "build", "--isolation=chroot", "--pull-never", f"--tag={name}"),
            *(f"--build-arg={key}={value}" for key, value in arguments.items()),
            *("--build-arg=BASE=localhost/base", f"--file={ROOT}/deploy/{dockerfile}", ROOT),
        )
        description = json.loads(_output(*self._buildah, "inspect", "--type=image", name))
        container = _output(*self._buildah, "from", "--pull-never", name)
        # With the vfs driver this only names a folder, so there is nothing to unmount.
        root = _output(*self._buildah, "mount", container)
        return Image(Path(root), description["OCIv1"]["config"])


@dataclass
class Image:
    """An image's files, and its OCI configuration."""

    root: Path
    config: dict

    def as_its_user(self, *command):
        """Wrap a command, to run it with the image's user, environment and working directory."""
        user, group = self.config["User"].split(":")
        variables = [*self.config["Env"], *map("=".join, NO_TELEMETRY.items())]
        return [
            *("/usr/bin/setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"),
            *("--bounding-set=-all", "--inh-caps=-all", "--no-new-privs", "--pdeathsig=keep"),
            *("env", "--ignore-environment", f"--chdir={self.config['WorkingDir']}", *variables),
            *command,
        ]

    def command(self, *arguments, entrypoint=None, models=None):
        """The equivalent of `docker run`. `models` is a folder to mount at /models."""
        flags = [
            "--unshare-pid",
            "--unshare-net",
            "--unshare-ipc",
            "--as-pid-1",
            "--die-with-parent",
        ]
        flags += ["--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        for writable in ("/var/lib/clearspan", "/tmp", "/dev/shm"):
            flags += ["--perms", "1777", "--tmpfs", writable]
        if models:
            flags += ["--ro-bind", models, "/models"]
        start = [entrypoint] if entrypoint else self.config["Entrypoint"]
        inside = self.as_its_user(*start, *(arguments or self.config["Cmd"]))
        return [program("bwrap"), *flags, *inside]

    def run(self, *arguments, **options):
        command = self.command(*arguments, **options)
        return subprocess.run(command, capture_output=True, text=True, timeout=6 * TIMEOUT)

    @contextmanager
    def running(self, log_path, *arguments, models=None):
        if models:  # bubblewrap cannot make a mount point in a read-only root.
            (self.root / "models").mkdir()
        with log_path.open("w") as log:
            process = subprocess.Popen(
                self.command(*arguments, models=models),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        (init,) = wait_until(psutil.Process(process.pid).children, "the container starts")
        try:
            yield Container(self, process, init, log_path)
        finally:
            if process.poll() is None:
                init.kill()  # The kernel then ends all else in its namespace.
            process.wait(TIMEOUT)
            if models:
                (self.root / "models").rmdir()


@dataclass
class Container:
    """A running image. `init` is the process that has ID 1 inside."""

    image: Image
    process: subprocess.Popen
    init: psutil.Process
    log_path: Path

    def exec(self, *command, stdin=None):
        """The equivalent of `docker exec`."""
        enter = ["nsenter", f"--target={self.init.pid}", "--mount", "--net", "--pid", "--ipc"]
        command = [*enter, *self.image.as_its_user(*command)]
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=3 * TIMEOUT
        )

    def wait_for_log(self, text):
        def is_there():
            assert self.process.poll() is None, f"it exited:\n{self.log_path.read_text()}"
            return text in self.log_path.read_text()

        wait_until(is_there, f"the container prints {text}", 3 * TIMEOUT)

    def stop(self):
        """Send SIGTERM as `docker stop` does, and return the exit status."""
        self.init.terminate()
        return self.process.wait(3 * TIMEOUT)
