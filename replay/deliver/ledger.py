"""What one destination has been sent: a row for each request, with its spans as an Arrow blob."""

import json
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from replay.errors import ReplayError, TryLater
from replay.runtime import disk
from replay.store.records import Family

if TYPE_CHECKING:
    import polars as pl

FORMAT = 3
#: `covers` is set for a root alone, and `again` for a span that was sent before. Entries of
#: format 1 lack `rules` and all after it, and those of format 2 lack `prompt_trace_id`.
COLUMNS = (
    *("trace_id", "span_id", "start", "called", "fingerprint", "digest", "covers", "again"),
    *("rules", "tokens", "response", "pool", "stands_for", "prompt_trace_id"),
)
#: The statements that make each format of the one before. A new ledger goes through them all.
_MIGRATIONS = {
    1: """
        CREATE TABLE requests (
            id INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT, at REAL, note TEXT,
            count INTEGER, first_call INTEGER, last_call INTEGER
        );
        CREATE INDEX requests_by_state ON requests (state, at);
        CREATE INDEX requests_by_call ON requests (last_call, first_call);
        CREATE TABLE blobs (id INTEGER PRIMARY KEY, checksum INTEGER, spans BLOB);
        CREATE TABLE traces (trace_id TEXT, id INTEGER, PRIMARY KEY (trace_id, id)) WITHOUT ROWID;
        CREATE TABLE complete (
            anchor TEXT PRIMARY KEY, family INTEGER, signature TEXT,
            sessions INTEGER, spans INTEGER, live INTEGER, set_aside INTEGER, excluded INTEGER
        ) WITHOUT ROWID;
        CREATE TABLE credentials (salt BLOB, fingerprint BLOB)
    """,
    2: "CREATE TABLE pools (pool TEXT, id INTEGER, PRIMARY KEY (pool, id)) WITHOUT ROWID",
    # Older formats read back across all projects, so nothing of theirs counts as stored.
    3: """
        ALTER TABLE requests ADD attempts INTEGER DEFAULT 0;
        ALTER TABLE requests ADD on_its_way REAL DEFAULT 0;
        UPDATE requests SET attempts = 1 WHERE state IN ('doubt', 'blind retry');
        UPDATE requests SET state = 'due' WHERE state IN ('retry', 'blind retry', 'gap');
        UPDATE requests SET state = 'accepted' WHERE state = 'unchecked';
        ALTER TABLE complete RENAME set_aside TO rejected;
        CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT);
        INSERT INTO facts SELECT 'salt', '"' || lower(hex(salt)) || '"' FROM credentials;
        INSERT INTO facts SELECT 'credentials', '"' || lower(hex(fingerprint)) || '"'
            FROM credentials;
        DROP TABLE credentials
    """,
}


class State(StrEnum):
    """What has become of a span. The manual's page on delivery has the diagram."""

    #: Not final yet. The ledger never has this one.
    HELD = "held"
    #: To be sent. The ledger has it only for what was sent before.
    DUE = "due"
    #: Written before the request, and left so if its outcome does not become known.
    DOUBT = "doubt"
    #: The backend said that it took it.
    ACCEPTED = "accepted"
    #: The backend listed it.
    STORED = "stored"
    #: Refused, or accepted twice and never stored.
    REJECTED = "rejected"
    #: Twice in doubt, where nothing can be read back.
    SET_ASIDE = "set aside"
    #: Left to the live extension.
    LIVE = "live"


#: The backend has these, or may have.
DELIVERED = State.DOUBT, State.ACCEPTED, State.STORED, State.SET_ASIDE


class Request(NamedTuple):
    state: State
    #: 0 until it is entered.
    id: int = 0
    #: When it ended, or 0 if its spans were found and not sent.
    at: float = 0
    spans: int = 0
    #: How often its spans have been sent, leaving out doubts that were read and not found.
    attempts: int = 0
    #: For how many seconds after `at` it may yet arrive.
    on_its_way: float = 0


class Complete(NamedTuple):
    """The counts of a family of which nothing is left to send."""

    sessions: int
    spans: int
    live: int
    rejected: int
    excluded: int


class Ledger:
    """The SQLite record of one destination's requests. Threads may share it.

    A new one reads as empty, and writes no file, until it is held `exclusive`.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._lock = threading.RLock()
        self._connect()

    @contextmanager
    def _access(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            if disk.is_corruption(error) or "no such" in str(error):
                raise damaged(self.file) from None
            raise ReplayError(f"{self.file}: {error}") from None

    def _connect(self) -> None:
        exists = self.file.exists()
        with self._access():
            source = self.file if exists else ":memory:"
            self._db = db = sqlite3.connect(source, 60, check_same_thread=False)
            if (version := self._format()) == FORMAT:
                return
            if version > FORMAT:
                raise ReplayError(f"{self.file} was written by a newer replay. Upgrade this one")
            if exists and version < 1:
                raise damaged(self.file)
            with db:
                db.execute("BEGIN IMMEDIATE")  # another run may be migrating it too
                for version in range(self._format() + 1, FORMAT + 1):
                    for statement in _MIGRATIONS[version].split(";"):
                        db.execute(statement)
                db.execute(f"PRAGMA user_version = {FORMAT}")

    def _format(self) -> int:
        return int(self._query("PRAGMA user_version")[0][0])

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Locks the ledger for this run, and creates its file if there is none.

        The file is created atomically, so one without our tables is always a damaged one.
        """
        disk.private_folder(self.file.parent)
        with disk.locked(self.file.with_suffix(".lock"), 0, "this destination"):
            if not self.file.exists():
                for leftover in self.file.parent.glob(f"{self.file.name}-*"):
                    leftover.unlink()
                disk.write(self.file, self._db.serialize())
            self.close()
            self._connect()
            self._query("PRAGMA journal_mode = WAL")
            with self._writing() as db:  # a killed run's requests may have gone on until now
                update = "UPDATE requests SET at = ?, note = ? WHERE state = ? AND note IS NULL"
                db.execute(update, [time.time(), "the run was killed", State.DOUBT])
            yield

    def is_in_use(self) -> bool:
        try:
            with disk.locked(self.file.with_suffix(".lock"), 0, "this destination"):
                return False
        except TryLater:
            return True

    def close(self) -> None:
        with self._lock:  # an interrupted run may still have a thread in a query
            self._db.close()

    @contextmanager
    def _writing(self, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Opens a write transaction, which is synced to disk only if `durable`.

        Only the entry made before a request needs that: an outcome lost to a power cut just leaves
        the request in doubt.
        """
        with self._access(), self._db:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            yield self._db

    def _query(self, sql: str, *values: object) -> list[Any]:
        with self._access():
            return self._db.execute(sql, values).fetchall()

    def begin(self, spans: "pl.DataFrame", attempts: int, on_its_way: float) -> int:
        """Enters a request that is about to be made, and returns its id."""
        row = _Row.of(spans)
        with self._writing(durable=True) as db:
            request = Request(
                state=State.DOUBT, at=time.time(), attempts=attempts, on_its_way=on_its_way
            )
            return row.insert(db, request)

    def conclude(
        self, request: int, state: State, note: str | None = None, on_its_way: float = 0
    ) -> None:
        with self._writing() as db:
            update = "UPDATE requests SET state = ?, at = ?, note = ?, on_its_way = ? WHERE id = ?"
            db.execute(update, [state, time.time(), note, on_its_way, request])

    def withdraw(self, request: int) -> None:
        """Deletes a request that cannot have stored anything. Its id is never used again."""
        with self._writing() as db:
            db.execute("DELETE FROM requests WHERE id = ?", [request])
            db.execute("DELETE FROM blobs WHERE id = ?", [request])

    def enter(self, parts: Iterable[tuple[State, "pl.DataFrame"]], note: str | None = None) -> None:
        """Enters spans that no request of ours has stored."""
        with self._writing() as db:
            for state, spans in parts:
                _Row.of(spans).insert(db, Request(state=state), note)

    def move(self, requests: Iterable[Request], note: str | None = None) -> None:
        """Saves each request's `state` and `attempts`."""
        with self._writing() as db:
            for request in requests:
                db.execute(
                    "UPDATE requests SET state = ?, attempts = ?, note = IFNULL(?, note)"
                    " WHERE id = ?",
                    [request.state, request.attempts, note, request.id],
                )
                if request.state != State.STORED:
                    db.execute("DELETE FROM complete")

    def split(self, request: Request, found: "pl.DataFrame", rest: "pl.DataFrame") -> Request:
        """Marks some of its spans as stored, and returns a request like it for the rest."""
        with self._writing() as db:
            _Row.of(found).replace(db, request._replace(state=State.STORED))
            number = _Row.of(rest).insert(db, request, "partly stored")
        return request._replace(id=number, spans=rest.height)

    def take_over(self, other: "Ledger", since: float, lag: float, *, is_trusted: bool) -> None:
        """Enters another ledger's deliveries. Unless trusted, they are only to be looked for."""
        with self._writing() as db:
            for request in other.requests(*DELIVERED, since=since):
                if not is_trusted:
                    request = request._replace(state=State.ACCEPTED, attempts=0)
                request = request._replace(on_its_way=max(request.on_its_way, lag))
                _Row.of(other.spans_of(request.id)).insert(db, request, "taken over")

    def distrust(self, up_to: int, on_its_way: float) -> None:
        """Marks what is recorded as to be read back again, as it may be another project's.

        The attempts of the requests up to `up_to` are reset.
        """
        with self._writing() as db:
            db.execute(
                "UPDATE requests SET attempts = 0, on_its_way = MAX(on_its_way, ?) WHERE id <= ?",
                [on_its_way, up_to],
            )
            for old, new in ((State.STORED, State.ACCEPTED), (State.REJECTED, State.DUE)):
                db.execute("UPDATE requests SET state = ? WHERE state = ?", [new, old])
            db.execute("DELETE FROM requests WHERE state = ?", [State.LIVE])
            db.execute("DELETE FROM complete")

    def requests(self, *states: State, since: float = 0) -> list[Request]:
        rows = self._query(
            "SELECT state, id, at, count, attempts, on_its_way FROM requests"
            " WHERE state IN (SELECT value FROM json_each(?)) AND at >= ? ORDER BY id",
            json.dumps(states),
            since,
        )
        return [Request(State(state), *rest) for state, *rest in rows]

    def has_deliveries(self) -> bool:
        select = "SELECT 1 FROM requests WHERE state IN (?, ?, ?) LIMIT 1"
        return bool(self._query(select, State.ACCEPTED, State.STORED, State.SET_ASIDE))

    def dismiss_rejections(self) -> None:
        """Notes that a person has seen those so far. Their spans stay rejected."""
        self.remember({"dismissed": [request.id for request in self.requests(State.REJECTED)]})

    def has_undismissed_rejections(self) -> bool:
        dismissed = set(self.facts().get("dismissed", ()))
        return any(request.id not in dismissed for request in self.requests(State.REJECTED))

    def spans_in(self, state: State) -> int:
        return int(self._query("SELECT TOTAL(count) FROM requests WHERE state = ?", state)[0][0])

    def last_note(self, state: State) -> str | None:
        notes = self._query("SELECT note FROM requests WHERE state = ? ORDER BY id", state)
        return notes[-1][0] if notes else None

    def last_request(self) -> int:
        return int(self._query("SELECT IFNULL(MAX(id), 0) FROM requests")[0][0])

    def spans_of(self, request: int) -> "pl.DataFrame":
        import polars as pl

        from replay.model.columns import TEXT, WHOLE, filled_out
        from replay.model.spans import IDENTITY_SCHEMA

        found = self._query("SELECT checksum, spans FROM blobs WHERE id = ?", request)
        if (
            not found
            or not isinstance(found[0][1], bytes)
            or zlib.crc32(found[0][1]) != found[0][0]
        ):
            raise damaged(self.file)
        spans = pl.read_ipc(found[0][1])
        if "rules" not in spans.columns:
            spans = filled_out(
                spans.with_columns(rules=pl.lit(1, WHOLE), tokens=pl.lit(None, WHOLE)),
                IDENTITY_SCHEMA,
            )
        return filled_out(spans, {"prompt_trace_id": TEXT})[list(COLUMNS)]

    def history(self, spans: "pl.DataFrame", up_to: int) -> "pl.DataFrame":
        """The entries that may share a trace, call or pool with `spans`, up to request `up_to`.

        Each has its request's id, state and attempts.
        """
        import polars as pl

        names = json.dumps([*spans["trace_id"].unique(), *_pools(spans)])
        rows = self._query(
            "SELECT id, state, attempts FROM requests WHERE id <= ? AND id IN ("
            " SELECT id FROM traces WHERE trace_id IN (SELECT value FROM json_each(?))"
            " UNION SELECT id FROM pools WHERE pool IN (SELECT value FROM json_each(?))"
            " UNION SELECT id FROM requests WHERE last_call >= ? AND first_call <= ?) ORDER BY id",
            *(up_to, names, names, spans["called"].min(), spans["called"].max()),
        )
        entries = [self.spans_of(row[0]) for row in rows]
        counts = pl.Series([len(spans) for spans in entries], dtype=pl.Int64)
        schema = {"request": pl.Int64, "state": pl.String, "attempts": pl.Int64}
        requests = pl.DataFrame(rows, schema, orient="row").select(
            pl.all().repeat_by(counts).explode()
        )
        return pl.concat([spans.select(COLUMNS).clear(), *entries]).hstack(requests)

    def complete(self, signature: str) -> dict[int, Complete]:
        columns = ", ".join(Complete._fields)
        rows = self._query(f"SELECT family, {columns} FROM complete WHERE signature = ?", signature)
        return {row[0]: Complete._make(row[1:]) for row in rows}

    def mark_complete(
        self, signature: str, families: list[Family], counts: dict[int, Complete]
    ) -> None:
        """Records the counts of the families that have nothing left to send.

        A family's row is keyed by one of its traces, so it replaces the row from before the family
        changed.
        """
        rows = [(f.trace_id, f.id, signature, *counts[f.id]) for f in families if f.id in counts]
        with self._writing() as db:
            db.executemany("REPLACE INTO complete VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def mark_none_complete(self) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM complete")

    def facts(self) -> dict[str, Any]:
        """What the ledger has recorded about its destination, by name."""
        return {name: json.loads(text) for name, text in self._query("SELECT * FROM facts")}

    def remember(self, facts: Mapping[str, object]) -> None:
        rows = [(name, json.dumps(value)) for name, value in facts.items()]
        with self._writing() as db:
            db.executemany("REPLACE INTO facts VALUES (?, ?)", rows)


class _Row(NamedTuple):
    """A request's spans, serialized for the database before the lock is taken."""

    blob: bytes
    traces: list[str]
    pools: list[str]
    #: Its `count`, `first_call` and `last_call`.
    extent: dict[str, object]

    @classmethod
    def of(cls, spans: "pl.DataFrame") -> "_Row":
        import polars as pl

        plain = pl.CompatLevel.oldest()
        blob = (
            spans[list(COLUMNS)].write_ipc(None, compression="lz4", compat_level=plain).getvalue()
        )
        calls = spans["called"]
        extent: dict[str, object] = {
            "count": len(calls),
            "first_call": calls.min(),
            "last_call": calls.max(),
        }
        return cls(blob, spans["trace_id"].unique().to_list(), _pools(spans), extent)

    def insert(self, db: sqlite3.Connection, request: Request, note: str | None = None) -> int:
        """Writes a new request that is like the given one, and returns its id."""
        return self.replace(db, request._replace(id=0), note)

    def replace(self, db: sqlite3.Connection, request: Request, note: str | None = None) -> int:
        number = db.execute(
            "REPLACE INTO requests VALUES (NULLIF(:id, 0), :state, :at, :note,"
            " :count, :first_call, :last_call, :attempts, :on_its_way)",
            {**request._asdict(), **self.extent, "note": note},
        ).lastrowid
        db.execute(
            "REPLACE INTO blobs VALUES (?, ?, ?)", [number, zlib.crc32(self.blob), self.blob]
        )
        db.executemany("REPLACE INTO traces VALUES (?, ?)", [(t, number) for t in self.traces])
        db.executemany("REPLACE INTO pools VALUES (?, ?)", [(p, number) for p in self.pools])
        return number or 0


def _pools(spans: "pl.DataFrame") -> list[str]:
    """The pools of subagents' calls that these spans are in, or sum up."""
    named = spans["pool"], spans["stands_for"].drop_nulls().explode()
    return list(
        {pool for column in named if column.count() for pool in column.drop_nulls().unique()}
    )


def damaged(file: Path) -> ReplayError:
    return ReplayError(
        f"the ledger {file} is damaged. Restore it from a backup, or move it away: "
        "a backend that can be read back then gets what it lacks, and any other gets everything"
    )
