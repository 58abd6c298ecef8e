"""A real S3 server (MinIO) on loopback, which a test may kill and start again."""

import os
import ssl
import subprocess
from pathlib import Path
from urllib.parse import quote

import httpx
from obstore.store import S3Store

from .certificates import AUTHORITY, SIGNED, make_certificate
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

    def __init__(self, directory, *, tls=False):
        """With `tls`, it speaks HTTPS, and `authority` is the certificate to trust."""
        self.address = f"{HOST}:{free_port()}"
        self.process = None
        self._directory = Path(directory)
        (self._directory / "data" / BUCKET).mkdir(parents=True)
        self.authority = self._make_certificates() if tls else None
        self._endpoint = f"{'https' if tls else 'http'}://{self.address}"
        trust = {"root_certificate": self.authority.read_text()} if tls else {}
        self.store = S3Store(
            BUCKET,
            endpoint=self._endpoint,
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True, **trust},
        )

    def url(self, prefix):
        return f"s3://{self._endpoint.removeprefix('http://')}/{BUCKET}/{prefix}"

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

    def _make_certificates(self):
        folder = self._directory / ".minio/certs"
        folder.mkdir(parents=True)
        make_certificate(folder, "ca", AUTHORITY)
        make_certificate(folder, "public", f"{SIGNED} -addext subjectAltName=IP:{HOST}")
        (folder / "public.key").rename(folder / "private.key")
        return folder / "ca.crt"

    def _answers(self):
        assert self.process.poll() is None, "MinIO exited"
        try:
            trust = ssl.create_default_context(cafile=self.authority) if self.authority else True
            url = f"{self._endpoint}/minio/health/cluster"
            health = httpx.get(url, verify=trust, trust_env=False)
        except httpx.TransportError:
            return False
        return health.status_code == 200
