"""When Redis's name moves to a new primary, traces and the response cache follow it."""

import contextlib
import itertools
import socket
import socketserver
import threading

import pytest

from harness import Server, scale, wait_until
from harness.launch import HOST
from harness.redis_process import RedisProcess


class MovableAddress(socketserver.ThreadingTCPServer):
    """Stands in for a DNS name, so only new connections follow a change of `target_port`."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__((HOST, 0), None)
        self.target_port = target_port
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _address):
        with socket.create_connection((HOST, self.target_port)) as redis:
            threading.Thread(target=relay, args=(redis, client), daemon=True).start()
            relay(client, redis)


def relay(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "flags",
    [
        "--redis-url=redis://{host}:{port}",
        "--cache-config=redis,host={host} --cache-config=redis,port={port}",
    ],
    ids=["traces", "cache"],
)
def test_writes_reach_the_new_primary_though_the_old_one_stays_up(tmp_path, flags):
    model, numbers = scale("cached", 2, "response_cache { enable: true }"), itertools.count()

    def is_written_to(redis):
        server.http.post(
            "/v2/models/cached/generate", json={"IN": next(numbers)}
        ).raise_for_status()
        return redis.client.dbsize()

    with (
        RedisProcess(tmp_path) as old,
        RedisProcess(tmp_path) as new,
        MovableAddress(old.port) as name,
        Server(
            tmp_path, [model], flags.format(host=HOST, port=name.server_address[1]).split()
        ) as server,
    ):
        wait_until(lambda: is_written_to(old), "the first primary is in use")
        name.target_port = new.port
        old.client.replicaof(HOST, new.port)
        wait_until(lambda: is_written_to(new), "the new primary is in use")
