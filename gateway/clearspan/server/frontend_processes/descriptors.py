"""Passes file descriptors from the scheduler to a front-end process.

They have a socket of their own, because an asyncio transport cannot carry them. A message on the
link says what the next one is for.
"""

import asyncio
import os
import socket
from collections import deque

# The kernel limits how many descriptors a user has in transit, and gives no sign when that ends.
_RETRY_SECS = 0.002


class DescriptorSender:
    """Sends descriptors in order, and never blocks."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._unsent: deque[int] = deque()
        self._retry: asyncio.TimerHandle | None = None

    def send(self, descriptor: int) -> None:
        """Take a descriptor over, and close it once it has been sent, or never can be."""
        if self._socket.fileno() < 0:
            os.close(descriptor)
            return
        self._unsent.append(descriptor)
        if self._retry is None:
            self._send_unsent()

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        while self._unsent:
            os.close(self._unsent.pop())
        self._socket.close()

    def _send_unsent(self) -> None:
        self._retry = None
        while self._unsent:
            try:
                socket.send_fds(self._socket, [b"."], [self._unsent[0]])
            except OSError:  # It is full, or the process has died and `close` will follow.
                self._retry = asyncio.get_running_loop().call_later(_RETRY_SECS, self._send_unsent)
                return
            os.close(self._unsent.popleft())


def receive_descriptor(sock: socket.socket) -> int | None:
    """Wait for the next descriptor. Returns None if this process has no room for another."""
    _, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
    return descriptors[0] if descriptors else None
