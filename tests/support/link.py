"""A relay on real sockets: a slow link, or a proxy that buffers requests and loses replies."""

import queue
import socket
import threading
import time
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

PIECE = 4096


class Link(ThreadingTCPServer):
    """Its connections share its speed. If it `buffers`, it takes a request whole, at once."""

    daemon_threads = True
    block_on_close = False

    def __init__(self, backend, bits_a_second=None, buffers=False):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * PIECE)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.backend, self.bits_a_second, self.buffers = backend, bits_a_second, buffers
        #: Says, for each POST, whether its reply is lost.
        self.loses_reply = lambda: False
        #: While this is clear, nothing is taken from the client.
        self.is_up = threading.Event()
        self.is_up.set()
        self.carried = 0
        self._wire = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def carry(self, piece, to):
        with self._wire:
            time.sleep(8 * len(piece) / self.bits_a_second if self.bits_a_second else 0)
            self.carried += len(piece)
        to.sendall(piece)


class _Relay(BaseRequestHandler):
    def handle(self):
        link, self.is_post = self.server, False
        pieces = queue.Queue(0 if link.buffers else 1)
        with socket.create_connection(link.backend.server_address) as self.upstream:
            self.upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.take, args=(pieces,), daemon=True).start()
            threading.Thread(target=self.answer, daemon=True).start()
            with suppress(OSError):
                while piece := pieces.get():
                    link.carry(piece, self.upstream)
                self.upstream.shutdown(socket.SHUT_WR)

    def take(self, pieces):
        with suppress(OSError):
            while self.server.is_up.wait() and (piece := self.request.recv(PIECE)):
                self.is_post |= piece.startswith(b"POST ")
                pieces.put(piece)
        pieces.put(b"")

    def answer(self):
        with suppress(OSError):
            while piece := self.upstream.recv(1 << 16):
                was_post, self.is_post = self.is_post, False
                if was_post and self.server.loses_reply():
                    break
                self.request.sendall(piece)
            self.request.shutdown(socket.SHUT_RDWR)
