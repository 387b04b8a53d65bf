"""Pairs a backend with its ledger, and checks that the ledger is really that backend's.

No change of settings may silently send everything again, or silently send nothing.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from replay.config import Config
from replay.deliver.backends.base import Backend
from replay.deliver.ledger import Ledger, Request, State
from replay.deliver.options import UploadOptions
from replay.errors import ReplayError, TryLater
from replay.runtime.watcher import Watcher

if TYPE_CHECKING:
    from replay.deliver.http import Client
    from replay.deliver.readback import Reader


class Place(NamedTuple):
    host: str
    port: int
    project: str

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" + f" ({self.project})" * bool(self.project)


class Destination(ExitStack):
    """A backend with its ledger, and the connections to it, which close when it does."""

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
        self._place = Place(url.hostname or "", port, backend.project or "")
        name = options.destination or f"{url.scheme} {url.hostname} {port} {backend.project or ''}"
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]
        self._own_file = config.home / "ledgers" / f"{_slug(name)[:60]}-{digest}.sqlite"
        self.ledger = self.enter_context(closing(Ledger(self._own_file)))
        self._known = self.ledger.facts()
        #: A ledger that may be this backend's too, though the user has not said so.
        self._twin: Ledger | None = None
        if not self.ledger.has_deliveries():
            self._look_for_twin()
        self.warnings = tuple(self._warnings())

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

    @property
    def page(self) -> str | None:
        """The URL of the project's web page, once the project has been found."""
        project_id = self.reader.project_id if self.knows_project else None
        return self.backend.page(project_id) if project_id else None

    @property
    def knows_project(self) -> bool:
        """Whether a run looks the project up."""
        return not self.options.dry_run and (self.reads_back or self.backend.sends_by_project_id)

    @property
    def read_failure(self) -> TryLater | None:
        return self.reader.failure if self.reads_back else None

    def open_requests(self) -> list[Request]:
        """The ledger's requests whose outcome must be settled before anything is sent."""
        unread = (State.ACCEPTED, State.SET_ASIDE) if self.reads_back else ()
        return self.ledger.requests(State.DOUBT, *unread)

    def is_as_recorded(self) -> bool:
        """Whether the settings and the project are still those that the ledger has recorded.

        With reading back on, this asks the backend, since the project may have been made anew.
        """
        known = self._known
        facts = {**self._secrets, **self._whereabouts(), "read_back": self._wants_read_back}
        if self._twin or any(known.get(name) != fact for name, fact in facts.items()):
            return False
        return not self.reads_back or bool(
            self.reader.find_project() and self.reader.project_identity == known.get("project_id")
        )

    def question(self) -> str | None:
        """The question to stop at if the ledger may not be this backend's, or else None.

        There is none where reading back can tell.
        """
        if self.reads_back or self.options.same_account:
            return None
        known = self._secrets | self._known
        changed = [name for name in ("credentials", "path") if known[name] != self._secrets[name]]
        if self._twin and not self.options.destination:
            what = f"{self._already_sent(self._twin)}, so these may be there already"
        elif changed and self.ledger.has_deliveries():
            verb = "has" if changed == ["path"] else "have"
            what = f"the {' and the '.join(changed)} for {self.backend.address} {verb} changed"
        else:
            return None
        return (
            f"{what}. If it is the same place, run once with --same-account."
            " If it is another, give it a ledger of its own with --destination NAME"
        )

    def inherit(self) -> None:
        """Copies in other ledgers' deliveries to this address that the backend may not list.

        Those are what `--to otlp` has just sent or, where the backend hides old spans, all of the
        project's.
        """
        backend = self.backend
        if not self.reads_back or "project_id" in self._known:
            return
        for other in self._other_ledgers():
            if not any(map(self._is_our_address, _places_of(other))):
                continue
            facts = other.facts()
            lag = 0 if "project_id" in facts else backend.plain_otlp_seconds
            if backend.listed_days and self._is_same_project(facts):
                self.ledger.take_over(other, 0, lag, is_trusted=True)
            elif "project_id" not in facts:
                since = time.time() - backend.storing_seconds - lag
                self.ledger.take_over(other, since, lag, is_trusted=False)

    def _is_same_project(self, facts: Mapping[str, Any]) -> bool:
        if "project_id" in facts:
            return bool(facts["project_id"] == self.reader.project_identity)
        own = self.backend.headers
        spellings = own, own | self.backend.project_headers
        return "salt" in facts and any(
            self._hashed(facts["salt"], headers)["credentials"] == facts.get("credentials")
            for headers in spellings
        )

    def confirm(self, up_to: int) -> None:
        """Records in the ledger that it is this backend's, or raises the open `question`.

        If the project has changed, the requests up to `up_to` are to be read back again. Later ones
        are this run's.
        """
        if question := self.question():
            raise ReplayError(question)
        facts = self._whereabouts()
        facts |= {name: self._secrets[name] for name in self._secrets.keys() - self._known.keys()}
        if self.reads_back:
            facts["project_id"] = self.reader.project_identity
            if (before := self.ledger.facts().get("project_id")) != facts["project_id"]:
                self.ledger.distrust(up_to, 0 if before else self.backend.plain_otlp_seconds)
        self.ledger.remember(facts)

    def remember_secrets(self) -> None:
        """Saves the hashes of the current credentials and URL path in the ledger.

        Call it only once the user, or reading back, has settled what a change of them means.
        """
        self.ledger.remember(self._secrets)

    def remember_read_back(self) -> None:
        self.ledger.remember({"read_back": self._wants_read_back})

    @cached_property
    def _secrets(self) -> dict[str, str]:
        """Salted hashes of the credentials and of the URL's path, which may hold a key too."""
        salt = self._known.get("salt") or os.urandom(16).hex()
        return self._hashed(salt, self.backend.headers)

    def _hashed(self, salt: str, headers: Mapping[str, str]) -> dict[str, str]:
        url = urlsplit(self.backend.url)
        credentials = sorted((name.lower(), value) for name, value in headers.items())
        secrets = {"credentials": credentials, "path": [url.path.rstrip("/"), url.query]}
        return {"salt": salt} | {
            name: hashlib.pbkdf2_hmac(
                "sha256", json.dumps(secret).encode(), bytes.fromhex(salt), 5000
            ).hex()
            for name, secret in secrets.items()
        }

    def _whereabouts(self) -> dict[str, object]:
        """Every place that the ledger has served, and the other file names that lead to it."""
        places = dict.fromkeys([*(Place(*p) for p in self._known.get("places", [])), self._place])
        aliases = {*self._known.get("aliases", []), self._own_file.name} - {self.ledger.file.name}
        return {"places": [[*place] for place in places], "aliases": sorted(aliases)}

    def _warnings(self) -> Iterator[str]:
        """Yields warnings that the ledger may not be this backend's.

        A ledger named with `--destination` is the user's own word on what is one place, so a
        mismatch only warns.
        """
        if self.options.dry_run and not self.backend.missing and (question := self.question()):
            yield f"A real run would stop and ask: {question}."
        if (name := self.options.destination) and not self.reads_back:
            places = _places_of(self.ledger)
            if self._twin:
                yield f"{self._already_sent(self._twin)}. Ledger {name} is new, and gets them all."
            elif places and self._place not in places and self.ledger.has_deliveries():
                yield f"{name} was {places[-1]}. What went there is not sent to {self._place}."

    def _already_sent(self, other: Ledger) -> str:
        place = next(filter(self._may_be_ours, _places_of(other)))
        return f"{place} has been sent spans under another ledger, {other.file.name}"

    def _look_for_twin(self) -> None:
        others = list(self._other_ledgers())
        ours = (o for o in others if self._own_file.name in o.facts().get("aliases", []))
        same = next(ours, None)
        if not (same or self.reads_back):
            twins = (o for o in others if any(map(self._may_be_ours, _places_of(o))))
            self._twin = next(twins, None)
            if self.options.same_account:
                same, self._twin = self._twin, None
        if same:
            self.ledger, self._known = same, same.facts()

    def _other_ledgers(self) -> Iterator[Ledger]:
        """Yields the other ledgers that have deliveries, the latest used first.

        One that cannot be opened is skipped: that is its own destination's problem.
        """
        files = set(self._own_file.parent.glob("*.sqlite")) - {self._own_file, self.ledger.file}
        for file in sorted(files, key=os.path.getmtime, reverse=True):
            with suppress(ReplayError):
                if (other := self.enter_context(closing(Ledger(file)))).has_deliveries():
                    yield other

    def _may_be_ours(self, theirs: Place) -> bool:
        ours = self._place
        is_our_project = theirs.project in (ours.project, _slug(ours.project))
        is_apart = self.backend.keeps_projects_apart and not is_our_project
        return not is_apart and self._is_our_address(theirs)

    def _is_our_address(self, theirs: Place) -> bool:
        ours = self._place
        if ours.port != theirs.port and {ours.port, theirs.port} != {80, 443}:
            return False
        return _slug(ours.host) == _slug(theirs.host) or bool(
            _addresses(ours.host) & _addresses(theirs.host)
        )


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())


def _places_of(ledger: Ledger) -> list[Place]:
    """The places that a ledger has served. For formats 1 and 2, only its file's name tells."""
    if places := ledger.facts().get("places"):
        return [Place(*place) for place in places]
    named = re.fullmatch(r"https?-(.+?)-([1-9]\d{1,4})-(.*)-\w{12}", ledger.file.stem)
    return [Place(named[1], int(named[2]), named[3])] if named else []


def _addresses(host: str) -> set[object]:
    import socket

    try:
        return {found[4][0] for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):  # only a proxy may know it
        return {host.rstrip(".")}
