"""Clients that keep a model busy while a test looks at it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

MAX_REQUESTS_EACH = 2000


@contextmanager
def busy_clients(count, send):
    """Run `count` clients, each of which calls `send(index)` again as soon as it returns."""
    done = threading.Event()

    def keep_sending(index):
        for _ in range(MAX_REQUESTS_EACH):
            if done.is_set():
                return
            send(index)

    with ThreadPoolExecutor(count) as pool:
        clients = [pool.submit(keep_sending, index) for index in range(count)]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()
