"""One HTTP exchange, under a deadline for the whole of it."""

import gzip
import ssl
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import requests
import tenacity
import urllib3

from replay import __version__
from replay.config import Config
from replay.deliver.destination import Destination
from replay.errors import cause
from replay.runtime.watcher import Watcher

MAX_REPLY_BYTES = 64 << 20
CONNECTIONS = 4
BACKOFF = tenacity.wait_random_exponential(0.5, max=30, min=0.1)


class Response(NamedTuple):
    status: int
    content_type: str
    body: bytes
    retry_after: float = 0


class Failure(NamedTuple):
    """No whole reply came."""

    reason: str
    #: The request may have arrived.
    sent: bool
    #: Trying again cannot help.
    lasting: bool = False


def latest_result(state: tenacity.RetryCallState) -> Any:
    assert state.outcome
    return state.outcome.result()


class Client:
    def __init__(self, destination: Destination, config: Config, watcher: Watcher) -> None:
        self.destination = destination
        self._debug = watcher.note if config.flag("FI_OTLP_DEBUG") else None
        self._session = session = requests.Session()
        # Left to itself, requests would let .netrc replace our credentials, and a variable our CA.
        session.trust_env = False
        session.verify = destination.ca_file or True
        session.cert = destination.client_files
        session.headers.update({"User-Agent": f"replay/{__version__}", **destination.headers})
        self._proxies = {
            url: _proxies(config, url) for url in (destination.url, destination.read_url) if url
        }

    def close(self) -> None:
        self._session.close()

    def post(self, body: bytes) -> Response | Failure:
        headers = {"Content-Type": self.destination.content_type}
        if self.destination.gzip:
            body, headers["Content-Encoding"] = gzip.compress(body, 1, mtime=0), "gzip"
        return self._exchange("POST", self.destination.url, "", headers, body)

    def get(self, path: str) -> Response | Failure:
        return self._exchange("GET", self.destination.read_url or "", path, {}, None)

    def without_keys(self, text: str) -> str:
        """A backend may quote our request in its complaint."""
        for value in self.destination.headers.values():
            for secret in (value, value.rpartition(" ")[2]):
                text = text.replace(secret, "[REDACTED]") if len(secret) > 3 else text
        return text

    def _exchange(
        self, method: str, base: str, path: str, headers: dict[str, str], body: bytes | None
    ) -> Response | Failure:
        """requests times each read alone, so a dripping reply is left behind on its own thread."""
        timeout, began = self.destination.timeout, time.monotonic()
        result: Future[Response | Failure] = Future()

        def exchange() -> None:
            try:
                with self._session.request(
                    *(method, base + path),
                    data=body,
                    headers=headers,
                    proxies=self._proxies[base],
                    timeout=(0.9 * timeout, timeout),  # a failure to connect must be told as one
                    allow_redirects=False,
                    stream=True,
                ) as reply:
                    result.set_result(_response(reply))
            except (OSError, urllib3.exceptions.HTTPError) as error:
                result.set_result(_failure(error))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        try:
            outcome = result.result(timeout)
        except TimeoutError:
            outcome = Failure(f"no whole reply within {timeout:g} s", sent=True)
        if self._debug:
            told = outcome.status if isinstance(outcome, Response) else outcome.reason
            took = time.monotonic() - began
            self._debug(f"{method} {path or f'{len(body or ()):,} bytes'}: {told}, {took:.3f} s")
        return outcome


def _proxies(config: Config, url: str) -> dict[str, str]:
    def setting(name: str) -> str | None:
        return config.get(name) or config.get(name.upper())

    # With no list at all, requests would look for one in the process's own variables.
    if requests.utils.should_bypass_proxies(url, setting("no_proxy") or ","):
        return {}
    schemes = ("http", "https", "all")
    return {scheme: proxy for scheme in schemes if (proxy := setting(f"{scheme}_proxy"))}


def _response(reply: requests.Response) -> Response | Failure:
    body = bytearray()
    for chunk in reply.iter_content(1 << 16):
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            return Failure(f"a reply of over {MAX_REPLY_BYTES >> 20} MiB", sent=True)
    try:
        wait = urllib3.Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        wait = 0
    content_type = reply.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    return Response(reply.status_code, content_type, bytes(body), wait)


def _failure(error: BaseException) -> Failure:
    """Named by its first cause: the outer messages quote the URL, which may hold a key."""
    origin = error
    while inner := origin.__cause__ or origin.__context__:
        origin = inner
    reason = cause(origin)
    if isinstance(origin, ssl.SSLCertVerificationError):
        return Failure(f"the certificate is not trusted: {origin.verify_message}", False, True)
    if isinstance(error, requests.exceptions.SSLError):
        return Failure(f"TLS failed: {reason}", True, not isinstance(origin, ssl.SSLEOFError))
    if isinstance(error, ValueError):
        return Failure("the address or the proxy's address is not valid", False, True)
    never_connected = error.args and isinstance(error.args[0], urllib3.exceptions.MaxRetryError)
    return Failure(reason, sent=not never_connected)
