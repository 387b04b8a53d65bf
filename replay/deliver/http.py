"""The HTTP client. Requests time out on silence, and stop sending when they are given up."""

import gzip
import json
import socket
import ssl
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

import requests
import tenacity
import urllib3

from replay import __version__
from replay.config import Config
from replay.deliver.backends.base import Backend, Query
from replay.deliver.replies import JSON, Busy, Denied, InDoubt, Reply, TooLarge
from replay.errors import ReplayError, cause
from replay.runtime.watcher import Watcher

Result = TypeVar("Result")
MAX_REPLY_BYTES = 256 << 20
#: A request of up to this size has not failed for being large.
SMALL_BYTES = 64_000
#: Polars installs a SIGINT handler under which a wait with no time limit simply resumes.
WAKE_SECONDS = 0.1
_BACKOFF = tenacity.wait_random_exponential(0.5, max=30, min=0.1)


def patiently(
    attempt: Callable[[], Result], seconds: float, watcher: Watcher, stopped: threading.Event
) -> Result:
    """Tries again while `attempt` raises `Busy`, and raises that once `seconds` are used up."""

    def busy(state: tenacity.RetryCallState) -> Busy:
        error = state.outcome.exception() if state.outcome else None
        assert isinstance(error, Busy)
        return error

    def tell(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 3:
            watcher.note(f"{busy(state)}. Trying again for up to {seconds:g} s")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Busy),
        wait=lambda state: max(_BACKOFF(state), busy(state).retry_after),
        stop=tenacity.stop_before_delay(seconds) | tenacity.stop_when_event_set(stopped),
        sleep=tenacity.sleep_using_event(stopped),
        before_sleep=tell,
        reraise=True,
    )(attempt)


class Client:
    """An HTTP client for one backend. Threads may share it.

    A request that gets no whole reply raises one of the errors of `replies`.
    """

    def __init__(self, backend: Backend, config: Config, watcher: Watcher) -> None:
        self._backend = backend
        self._debug = watcher.note if config.flag("FI_OTLP_DEBUG") else None
        self._session = session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, _Adapter())
        # Left to itself, requests would let .netrc replace our credentials, and a variable our CA.
        session.trust_env = False
        session.verify = backend.ca_file or True
        session.cert = backend.client_files
        session.headers.update({"User-Agent": f"replay/{__version__}", **backend.headers})
        self._proxies = {u: _proxies(config, u) for u in (backend.url, backend.read_url) if u}
        self._answered: WeakSet[socket.socket] = WeakSet()
        self._closed = False

    def close(self) -> None:
        """Aborts the requests under way. Idle connections are closed in the ordinary way."""
        self._closed = True
        if not any(thread.name == __name__ for thread in threading.enumerate()):
            for connection in self._answered:
                with suppress(OSError):
                    connection.setsockopt(*_resets_when_closed(False))
        self._session.close()

    def post(self, body: bytes) -> Reply:
        headers = {"Content-Type": self._backend.content_type, **self._backend.project_headers}
        if self._backend.gzip:
            body, headers["Content-Encoding"] = gzip.compress(body, 1, mtime=0), "gzip"
        return self._exchange("POST", self._backend.url, "", _Body(body), headers=headers)

    def ask(self, path: str, query: Query, document: object = None) -> Reply:
        """GETs a path below the read address, or POSTs `document` to it as JSON."""
        base = self._backend.read_url or ""
        if document is None:
            return self._exchange("GET", base, path, _Body(b""), params=query)
        body, headers = _Body(json.dumps(document).encode()), {"Content-Type": JSON}
        return self._exchange("POST", base, path, body, params=query, headers=headers)

    def _exchange(self, method: str, base: str, path: str, body: "_Body", **more: Any) -> Reply:
        """Makes one request, and returns the whole reply.

        It runs on a thread of its own, as no socket timeout ends a reply that trickles in.
        """
        timeout, began = self._backend.timeout, time.monotonic()
        result: Future[Reply] = Future()

        def exchange() -> None:
            try:
                with self._session.request(
                    *(method, base + path),
                    data=body or None,
                    proxies=self._proxies[base],
                    timeout=timeout,
                    allow_redirects=False,
                    stream=True,
                    **more,
                ) as response:
                    connection = getattr(response.raw.connection, "sock", None)
                    if isinstance(connection, socket.socket):
                        self._answered.add(connection)
                    reply = _read(response, body)
                result.set_result(reply)
            except (OSError, urllib3.exceptions.HTTPError) as error:
                result.set_exception(_failure(error, body, timeout))
            except Exception as error:
                result.set_exception(error)

        (thread := threading.Thread(None, exchange, __name__, daemon=True)).start()
        while wait([result], WAKE_SECONDS).not_done:
            since = body.waiting_since
            if self._closed or (since and time.monotonic() - since > 2 * timeout):
                raise InDoubt(f"no whole reply within {2 * timeout:g} s")
        thread.join()
        if self._debug:
            told, took = result.exception() or result.result().status, time.monotonic() - began
            self._debug(f"{method} {path or f'{len(body):,} bytes'}: {told}, {took:.3f} s")
        return result.result()


class _Body:
    """A request body that is written in pieces, so that the timeout applies to each piece."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        #: How much the socket has been offered.
        self.offered = 0
        #: When all was written, or the latest large piece of the reply came.
        self.waiting_since: float | None = None if data else time.monotonic()

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[bytes]:
        size = max(16_384, len(self) // 16)
        for first in range(0, len(self), size):
            self.offered = min(first + size, len(self))
            yield self._data[first : self.offered]
        self.waiting_since = time.monotonic()


def _resets_when_closed(resets: bool) -> tuple[int, int, bytes]:
    """The `setsockopt` arguments that say whether closing a socket resets the connection.

    Without a reset the kernel goes on sending what it holds, even after a kill.
    """
    layout = "HH" if sys.platform == "win32" else "ii"
    return socket.SOL_SOCKET, socket.SO_LINGER, struct.pack(layout, resets, 0)


class _Adapter(requests.adapters.HTTPAdapter):
    def __init__(self) -> None:
        self._options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), _resets_when_closed(True)]
        if sys.platform != "win32":
            # Else the kernel takes megabytes at once, and their slow way out looks like silence.
            self._options.append((socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 32_768))
        super().__init__()

    def init_poolmanager(self, *args: Any, **more: Any) -> None:
        super().init_poolmanager(*args, socket_options=self._options, **more)

    def proxy_manager_for(self, proxy: str, **more: Any) -> Any:
        return super().proxy_manager_for(proxy, socket_options=self._options, **more)


def _proxies(config: Config, url: str) -> dict[str, str]:
    def setting(name: str) -> str | None:
        return config.get(name) or config.get(name.upper())

    # With no list at all, requests would look for one in the process's own variables.
    if requests.utils.should_bypass_proxies(url, setting("no_proxy") or ","):
        return {}
    schemes = ("http", "https", "all")
    return {scheme: proxy for scheme in schemes if (proxy := setting(f"{scheme}_proxy"))}


def _read(response: requests.Response, sent: _Body) -> Reply:
    body = bytearray()
    for chunk in response.iter_content(1 << 16):
        body += chunk
        sent.waiting_since = time.monotonic()
        if len(body) > MAX_REPLY_BYTES:
            raise InDoubt(f"a reply of over {MAX_REPLY_BYTES >> 20} MiB", lasting=True)
    retry_after = None
    with suppress(KeyError, urllib3.exceptions.InvalidHeader):
        retry_after = urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
    content_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    return Reply(response.status_code, content_type, bytes(body), retry_after)


def _failure(error: BaseException, body: _Body, timeout: float) -> ReplayError:
    """Turns a transport error into the error of `replies` that says what may have been stored.

    The message comes from the innermost cause: the outer ones quote the URL, which may hold a key.
    Only a body that was sent whole can have been stored, whatever a proxy makes the error look
    like.
    """
    origin = error
    while inner := origin.__cause__ or origin.__context__:
        origin = inner
    reason = f"silence for {timeout:g} s" if isinstance(origin, TimeoutError) else cause(origin)
    is_tls = isinstance(error, requests.exceptions.SSLError)
    lasting = is_tls and isinstance(origin, ssl.SSLError) and type(origin) is not ssl.SSLEOFError
    if isinstance(origin, ssl.SSLCertVerificationError):
        return Denied(f"the certificate is not trusted: {origin.verify_message}")
    if isinstance(error, ValueError) and not body.offered:
        return Denied("the address or the proxy's address is not valid")
    if body and body.offered == len(body):
        return InDoubt(f"TLS failed: {reason}" if is_tls else reason, lasting)
    if lasting:
        return Denied(f"TLS failed: {reason}")
    return TooLarge(reason) if body.offered and len(body) > SMALL_BYTES else Busy(reason)
