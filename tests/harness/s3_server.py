"""A real S3 server (MinIO) on loopback, which a test may kill and start again."""

import os
import subprocess
from pathlib import Path
from urllib.parse import quote

import httpx
from obstore.store import S3Store

from .launch import HOST, free_port
from .needs import program
from .util import TIMEOUT, wait_until

KEY_ID = "test-key-id"
SECRET = "test-secret-never-shown"
# With static keys, a client never asks a cloud's metadata address for any.
CREDENTIALS = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
BUCKET = "bucket"
_SETTINGS = {
    "MINIO_ROOT_USER": KEY_ID,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CI_CD": "on",  # This spares the memory that it would set aside for buffers.
}


class S3Server:
    """As a context manager, it is up on entry and gone on exit. Its objects outlast a restart."""

    def __init__(self, directory):
        self.address = f"{HOST}:{free_port()}"
        self.process = None
        self._directory = Path(directory)
        (self._directory / "data" / BUCKET).mkdir(parents=True)
        self.store = S3Store(
            BUCKET,
            endpoint=f"http://{self.address}",
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )

    def url(self, prefix):
        return f"s3://{self.address}/{BUCKET}/{prefix}"

    def upload(self, folder, prefix):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.store.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def put_raw(self, quoted_key, data):
        """Store an object under a key that obstore would tidy up or refuse."""
        command = [program("curl"), "--silent", "--fail", "--noproxy", "*", "--request", "PUT"]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY_ID}:{SECRET}"]
        command += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data-binary", "@-"]
        url = f"http://{self.address}/{BUCKET}/{quoted_key}"
        subprocess.run([*command, url], input=data, check=True, timeout=TIMEOUT)

    def put_folder_marker(self, key):
        self.put_raw(quote(key), b"")

    def delete(self, prefix):
        self.store.delete([each["path"] for each in self.store.list(prefix).collect()])

    def start(self):
        self.process = subprocess.Popen(
            [program("minio"), "server", "--quiet", "--address", self.address, "data"],
            cwd=self._directory,
            env={"PATH": os.environ["PATH"], "HOME": str(self._directory), **_SETTINGS},
            stdout=subprocess.DEVNULL,
        )
        wait_until(self._answers, "MinIO answers", timeout=3 * TIMEOUT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _answers(self):
        assert self.process.poll() is None, "MinIO exited"
        try:
            health = httpx.get(f"http://{self.address}/minio/health/cluster", trust_env=False)
        except httpx.TransportError:
            return False
        return health.status_code == 200
