"""Closes a connection without losing a call that is on its way, or an answer.

The answer to a ping shows that the client has read all that came before it. So the first GOAWAY
only warns. Once it has been read, the second names the last call to be served. When that is over
and has been read too, the socket closes: any sooner, a client that still wrote would reset it.
"""

from time import monotonic

from .frames import LARGEST, PING, frame, goaway
from .writer import Writer

_WARNED, _FAREWELL = b"warned??", b"farewell"
_ANSWER_SECS = 1.0  # some clients read nothing between their calls


class GracefulShutdown:
    def __init__(self, writer: Writer) -> None:
        self.is_final = False  # no more calls are served
        self._writer = writer
        self._awaited, self._since, self._undelivered_bytes = b"", 0.0, 0
        writer.control(goaway(LARGEST))
        self._await(_WARNED)

    def answered(self, ping: bytes, last_served_id: int, is_idle: bool) -> None:
        if ping != self._awaited:
            return
        self._awaited = b""
        if ping == _FAREWELL:
            self._writer.close()
            return
        self.is_final = True
        self._writer.control(goaway(last_served_id))
        if is_idle:
            self.calls_ended()

    def calls_ended(self) -> None:
        if self.is_final:
            self._await(_FAREWELL)

    def overdue_ping(self, now: float, limit_secs: float) -> bytes:
        """The one to take as answered, if any. The last bytes may still cross a slow network."""
        undelivered_bytes = self._writer.undelivered_bytes() if self._awaited == _FAREWELL else 0
        if undelivered_bytes != self._undelivered_bytes:
            self._undelivered_bytes, self._since = undelivered_bytes, now
        patience_secs = limit_secs if undelivered_bytes else _ANSWER_SECS
        return self._awaited if now - self._since > patience_secs else b""

    def _await(self, ping: bytes) -> None:
        self._awaited, self._since = ping, monotonic()
        self._writer.control(frame(PING, 0, 0, ping))
