"""Measures a client's progress in reading, which the event loop's own buffer hides."""

import asyncio
import fcntl
import struct
import termios


def undelivered_bytes(transport: asyncio.Transport) -> int:
    """The bytes written to the transport that its peer has not yet acknowledged.

    The kernel queues megabytes for a socket, and takes more only after a third of them have gone.
    So the transport's buffer can stand still for minutes while a slow client keeps reading.
    """
    buffered = transport.get_write_buffer_size()
    try:
        descriptor = transport.get_extra_info("socket").fileno()
        (queued,) = struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    except (OSError, ValueError):  # The socket is closed, or this kernel does not tell.
        return buffered
    return buffered + int(queued)
