"""A backend with its ledger, and whether that ledger is true of it.

No change of settings may silently send everything again, or silently send nothing.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from replay.config import Config
from replay.deliver.backends.base import Backend
from replay.deliver.ledger import Ledger, Request, State
from replay.deliver.options import UploadOptions
from replay.errors import ReplayError
from replay.runtime.watcher import Watcher

if TYPE_CHECKING:
    from replay.deliver.http import Client
    from replay.deliver.readback import Reader


class Place(NamedTuple):
    host: str
    port: int
    #: As it stands in a ledger's file name.
    project: str

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" + f" ({self.project})" * bool(self.project)


class Destination(ExitStack):
    def __init__(
        self,
        config: Config,
        backend: Backend,
        options: UploadOptions,
        watcher: Watcher,
        must_read: bool = False,
    ) -> None:
        super().__init__()
        self._must_read = must_read
        self.backend, self.options = backend, options
        self._config, self._watcher = config, watcher
        url = urlsplit(backend.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        self._place = Place(url.hostname or "", port, _slug(backend.project or ""))
        name = options.destination or f"{url.scheme} {url.hostname} {port} {backend.project or ''}"
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]
        self._own_file = config.home / "ledgers" / f"{_slug(name)[:60]}-{digest}.sqlite"
        self.ledger = self.enter_context(closing(Ledger(self._own_file)))
        self._known = self.ledger.facts()
        #: The ledger of another spelling, if the user has yet to say that it is this one's too.
        self._twin: Ledger | None = None
        if not (options.destination or self.ledger.has_deliveries()):
            self._look_for_twin()

    @property
    def reads_back(self) -> bool:
        return bool(self.backend.read_url) and (self._must_read or self._wants_read_back)

    @property
    def _wants_read_back(self) -> bool:
        asked = self.options.read_back
        return bool(self._known.get("read_back", True)) if asked is None else asked

    @cached_property
    def client(self) -> "Client":
        from replay.deliver.http import Client

        return self.enter_context(closing(Client(self.backend, self._config, self._watcher)))

    @cached_property
    def reader(self) -> "Reader":
        from replay.deliver.readback import Reader

        return Reader(self.backend, self.client, self.options.retry_for, self._watcher)

    def open_requests(self) -> list[Request]:
        """Those to clear up before anything is sent."""
        unread = (State.ACCEPTED, State.SET_ASIDE) if self.reads_back else ()
        return self.ledger.requests(State.DOUBT, *unread)

    def is_as_recorded(self) -> bool:
        """Where the backend is read this asks it, since its project may have been made anew."""
        known = self.ledger.facts()
        if self._twin or any(known.get(name) != fact for name, fact in self._facts().items()):
            return False
        return not self.reads_back or self.reader.find_project() == known.get("project_id", "")

    def question(self) -> str | None:
        """Why the ledger may not be this backend's, where reading back cannot tell."""
        if self.reads_back or self.options.same_account:
            return None
        address, known, facts = self.backend.address, self.ledger.facts(), self._facts()
        changed = [
            name for name in ("credentials", "path") if known.get(name, facts[name]) != facts[name]
        ]
        if self._twin:
            what = f"{self.backend} may be {_place_of(self._twin)}, which has been sent spans"
        elif changed and self.ledger.has_deliveries():
            verb = "has" if changed == ["path"] else "have"
            what = f"the {' and the '.join(changed)} for {address} {verb} changed"
        else:
            return None
        return (
            f"{what}. If it is the same place, run once with --same-account."
            " If it is another, give it a ledger of its own with --destination NAME"
        )

    def confirm(self, up_to: int) -> None:
        """Makes the ledger this backend's, or raises. Requests after `up_to` are this run's."""
        if question := self.question():
            raise ReplayError(question)
        known, facts = self.ledger.facts(), self._facts()
        if self.reads_back:
            facts["project_id"] = self.reader.project_id
            if known.get("project_id") != facts["project_id"]:
                self.ledger.distrust(up_to)
        elif self.options.destination and known.get("place", facts["place"]) != facts["place"]:
            was, name = _place_of(self.ledger), self.options.destination
            self._watcher.note(f"{name} was {was}. What went there is not sent to {self._place}.")
        if self.ledger.file != self._own_file:
            facts["aliases"] = sorted({*known.get("aliases", []), self._own_file.name})
        self.ledger.remember(facts)

    def _facts(self) -> dict[str, object]:
        """A path may hold a key too, so both are kept as salted hashes."""
        salt = self.ledger.facts().get("salt") or os.urandom(16).hex()
        url = urlsplit(self.backend.url)
        headers = sorted((name.lower(), value) for name, value in self.backend.headers.items())
        secrets = {"credentials": headers, "path": [url.path.rstrip("/"), url.query]}
        hashes = {
            name: hashlib.pbkdf2_hmac(
                "sha256", json.dumps(secret).encode(), bytes.fromhex(salt), 5000
            ).hex()
            for name, secret in secrets.items()
        }
        return {"salt": salt, "place": [*self._place], "read_back": self._wants_read_back, **hashes}

    def _look_for_twin(self) -> None:
        others = list(self._other_ledgers())
        for other in others:
            if self._own_file.name in other.facts().get("aliases", []):
                self.ledger, self._known = other, other.facts()
                return
        twin = None if self.reads_back else next(filter(self._may_be_ours, others), None)
        if twin and self.options.same_account:
            self.ledger, self._known = twin, twin.facts()
        else:
            self._twin = twin

    def _other_ledgers(self) -> Iterator[Ledger]:
        """The latest used first. One that cannot be opened is its own destination's problem."""
        files = set(self._own_file.parent.glob("*.sqlite")) - {self._own_file}
        for file in sorted(files, key=os.path.getmtime, reverse=True):
            with suppress(ReplayError):
                if (other := self.enter_context(closing(Ledger(file)))).has_deliveries():
                    yield other

    def _may_be_ours(self, other: Ledger) -> bool:
        ours, theirs = self._place, _place_of(other)
        if not theirs or (self.backend.keeps_projects_apart and theirs.project != ours.project):
            return False
        same_port = ours.port == theirs.port or {ours.port, theirs.port} == {80, 443}
        return same_port and (
            _slug(ours.host) == _slug(theirs.host)
            or not _addresses(ours.host).isdisjoint(_addresses(theirs.host))
        )


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())


def _place_of(ledger: Ledger) -> Place | None:
    """One of format 1 or 2 tells it by its file's name alone."""
    if place := ledger.facts().get("place"):
        return Place(*place)
    named = re.fullmatch(r"https?-(.+?)-([1-9]\d{1,4})-(.*)-\w{12}", ledger.file.stem)
    return Place(named[1], int(named[2]), named[3]) if named else None


def _addresses(host: str) -> set[object]:
    import socket

    try:
        return {found[4][0] for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):  # only a proxy may know it
        return {host.rstrip(".")}
