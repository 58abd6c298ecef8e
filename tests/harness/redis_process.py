"""A real redis-server on loopback, which a test may kill and start again."""

import subprocess
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .launch import HOST, free_port
from .needs import program
from .util import wait_until


class RedisProcess:
    """As a context manager, it is up on entry and gone on exit. It keeps nothing over a restart."""

    def __init__(self, directory, password=""):
        self.port = free_port()
        login = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{login}{HOST}:{self.port}"
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))
        self.process = None
        self._command = [program("redis-server"), "--bind", HOST, "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(directory), "--requirepass", password]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, "Redis answers")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
