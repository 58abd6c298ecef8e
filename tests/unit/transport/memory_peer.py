"""An HTTP/2 client joined to a connection in memory, with no socket and no waiting."""

from time import monotonic

from clearspan.settings import Settings
from e2e.grpc_transport.peer import Peer
from parsers.http2 import Socket, connect, feed, prefixed, run, settle

LIMIT_SECS = 30


class MemoryServer:
    """One connection whose calls echo their messages. To the client, this is its socket."""

    def __init__(self, keepalive=None):
        self.transport = Socket()
        self.connection, self.calls = self.do(connect, self.transport, Settings(), keepalive)
        self._secs_ahead = 0

    def do(self, action, *arguments):
        """Call a function on the server's event loop, and let its consequences happen."""

        async def act():
            result = action(*arguments)
            await settle()
            return result

        return run(act())

    def sweep(self, after_secs):
        """Apply the time limits as if so much more time had passed."""
        self._secs_ahead += after_secs
        self.do(self.connection.drop_if_stuck, monotonic() + self._secs_ahead, LIMIT_SECS)

    def sendall(self, data):
        run(feed(self.transport, self.connection, data, 256 << 10))

    def recv(self, size):
        run(settle())
        transport = self.transport
        data, transport.written = bytes(transport.written[:size]), transport.written[size:]
        assert data or transport.is_closed or transport.is_half_closed, "the server is silent"
        return data

    def close(self):
        self.transport.close()
        self.do(self.connection.connection_lost, None)


class MemoryPeer(Peer):
    def start(self, message, metadata=None):
        stream = self.open(metadata=metadata)
        self.send(stream, prefixed(message))
        self.flush()
        return stream

    def echoed(self, stream):
        answer = self.answer(stream)
        assert answer.status == 0, answer.problem
        (message,) = answer.messages()
        return message

    def echo(self, data, metadata=None):
        return self.echoed(self.start(data, metadata))

    def _connect(self, server, receive_bytes):
        return server
