"""What one destination has been sent: a row for each request, with its spans as an Arrow blob."""

import hashlib
import json
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from replay.deliver.destination import MAX_READABLE_SPANS
from replay.errors import ReplayError
from replay.runtime import disk
from replay.store.records import Family

if TYPE_CHECKING:
    import polars as pl

FORMAT = 2
#: `covers` is set for a root alone, and `again` for a span that was sent before. Entries of
#: format 1 lack the second line.
COLUMNS = (
    *("trace_id", "span_id", "start", "called", "fingerprint", "digest", "covers", "again"),
    *("rules", "tokens", "response", "pool", "stands_for"),
)
_FROM_FORMAT_1 = f"""
    CREATE TABLE IF NOT EXISTS pools (pool TEXT, id INTEGER, PRIMARY KEY (pool, id)) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT};
"""
_TABLES = f"""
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
    CREATE TABLE credentials (salt BLOB, fingerprint BLOB);
    {_FROM_FORMAT_1}
"""


class State(StrEnum):
    #: Written before the request, and left so if its outcome never becomes known.
    DOUBT = "doubt"
    ACCEPTED = "accepted"
    #: Accepted, in whole or part, and to be read back once in a later run.
    UNCHECKED = "unchecked"
    REJECTED = "rejected"
    #: Found at the backend under the live extension's own ids.
    LIVE = "live"
    #: The rest are to be sent again. It was in doubt, and then not found:
    RETRY = "retry"
    #: It was in doubt, and could not be read back:
    BLIND_RETRY = "blind retry"
    #: It was accepted, and then not found:
    GAP = "gap"


class Request(NamedTuple):
    id: int
    state: State
    at: float


class Complete(NamedTuple):
    """The counts of a family of which nothing is left to send."""

    sessions: int
    spans: int
    live: int
    set_aside: int
    excluded: int


class Ledger:
    """Reads as empty, and writes no file, until it is held `exclusive`. Threads may share it."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._lock = threading.RLock()
        with self._access():
            self._db = self._connect()

    @contextmanager
    def _access(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            if disk.is_corruption(error) or "no such" in str(error):
                raise damaged(self.file) from None
            raise ReplayError(f"{self.file}: {error}") from None

    def _connect(self) -> sqlite3.Connection:
        exists = self.file.exists()
        db = sqlite3.connect(self.file if exists else ":memory:", 60, check_same_thread=False)
        if not exists:
            db.executescript(_TABLES)
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version == 1:
            db.executescript(_FROM_FORMAT_1)
        elif version != FORMAT:
            db.close()
            if version > FORMAT:
                raise ReplayError(f"{self.file} was written by a newer replay. Upgrade this one")
            raise damaged(self.file)
        return db

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        disk.private_folder(self.file.parent)
        with disk.locked(self.file.with_suffix(".lock"), 0, "this destination"):
            self._create()
            yield

    def _create(self) -> None:
        """The file appears whole, so one without our tables is always a damaged one."""
        if not self.file.exists():
            for leftover in self.file.parent.glob(f"{self.file.name}-*"):
                leftover.unlink()
            disk.write(self.file, self._db.serialize())
        self._db.close()
        with self._access():
            self._db = self._connect()
            self._db.execute("PRAGMA journal_mode = WAL")

    def close(self) -> None:
        self._db.close()

    def start_over(self) -> Path:
        """Keeps the old file, and returns its name."""
        self._query("PRAGMA wal_checkpoint(TRUNCATE)")
        self.close()
        kept = self.file.rename(self.file.with_suffix(f".{int(time.time())}.old"))
        self._db = self._connect()
        self._create()
        return kept

    def go_back_to(self, kept: Path) -> None:
        self.close()
        kept.replace(self.file)
        self._create()

    @contextmanager
    def _writing(self, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Only intent must wait for the disk: an outcome lost to a power cut leaves a doubt."""
        with self._access(), self._db:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            yield self._db

    def _query(self, sql: str, *values: object) -> list[Any]:
        with self._access():
            return self._db.execute(sql, values).fetchall()

    def record(self, state: State, spans: "pl.DataFrame") -> int:
        row = _Row.of(spans)
        with self._writing(durable=True) as db:
            return row.insert(db, state, time.time())

    def conclude(self, request: int, state: State | None, note: str | None = None) -> None:
        """None forgets a request that cannot have stored anything."""
        with self._writing() as db:
            if state:
                update = "UPDATE requests SET state = ?, at = ?, note = ? WHERE id = ?"
                db.execute(update, [state, time.time(), note, request])
            else:
                _delete(db, request)

    def replace(self, old: Request | None, parts: Iterable[tuple[State, "pl.DataFrame"]]) -> None:
        """Enter what reading back has shown. It has no time, since nothing was sent."""
        with self._writing() as db:
            if old:
                _delete(db, old.id)
            for state, spans in parts:
                if spans.height:
                    _Row.of(spans).insert(db, state, 0)
                    if state not in (State.ACCEPTED, State.LIVE):
                        db.execute("DELETE FROM complete")

    def requests(self, *states: State, since: float = 0) -> list[Request]:
        rows = self._query(
            "SELECT id, state, at FROM requests"
            " WHERE state IN (SELECT value FROM json_each(?)) AND at >= ? ORDER BY id",
            json.dumps(states),
            since,
        )
        return [Request(number, State(state), at) for number, state, at in rows]

    def open_requests(self, readable: bool) -> list[Request]:
        """Those to clear up before anything is sent."""
        return (
            self.requests(State.DOUBT, State.UNCHECKED) if readable else self.requests(State.DOUBT)
        )

    def last_sent(self) -> float:
        return float(self._query("SELECT IFNULL(MAX(at), 0) FROM requests")[0][0])

    def count(self, state: State) -> int:
        return int(self._query("SELECT TOTAL(count) FROM requests WHERE state = ?", state)[0][0])

    def last_rejection(self) -> str | None:
        notes = self._query("SELECT note FROM requests WHERE state = ? ORDER BY id", State.REJECTED)
        return notes[-1][0] if notes else None

    def last_request(self) -> int:
        return int(self._query("SELECT IFNULL(MAX(id), 0) FROM requests")[0][0])

    def spans_of(self, request: int) -> "pl.DataFrame":
        import polars as pl

        from replay.model.columns import WHOLE, filled_out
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
        return spans[list(COLUMNS)]

    def history(self, spans: "pl.DataFrame", up_to: int) -> "pl.DataFrame":
        """Each entry that may be of the same trace, call or pool, with `request` and `state`."""
        import polars as pl

        names = json.dumps([*spans["trace_id"].unique(), *_pools(spans)])
        rows = self._query(
            "SELECT id, state FROM requests WHERE id <= ? AND id IN ("
            " SELECT id FROM traces WHERE trace_id IN (SELECT value FROM json_each(?))"
            " UNION SELECT id FROM pools WHERE pool IN (SELECT value FROM json_each(?))"
            " UNION SELECT id FROM requests WHERE last_call >= ? AND first_call <= ?) ORDER BY id",
            *(up_to, names, names, spans["called"].min(), spans["called"].max()),
        )
        entries = [self.spans_of(request) for request, _ in rows]
        counts = pl.Series([len(spans) for spans in entries], dtype=pl.Int64)
        schema = {"request": pl.Int64, "state": pl.String}
        requests = pl.DataFrame(rows, schema, orient="row").select(
            pl.all().repeat_by(counts).explode()
        )
        return pl.concat([spans.select(COLUMNS).clear(), *entries]).hstack(requests)

    def sizes(self, traces: Iterable[str]) -> dict[str, int]:
        """The most spans that the backend may have of each trace."""
        return dict(
            self._query(
                "SELECT trace_id, SUM(count) FROM traces JOIN requests USING (id)"
                " WHERE trace_id IN (SELECT value FROM json_each(?)) AND state IN (?, ?, ?)"
                " GROUP BY trace_id",
                *(json.dumps(list(traces)), State.ACCEPTED, State.UNCHECKED, State.DOUBT),
            )
        )

    def stored_traces(self) -> list[str]:
        """A few small traces that the backend should have: the first it took, and the latest."""
        select = (
            "SELECT trace_id FROM traces JOIN requests USING (id) WHERE state IN (?, ?)"
            " GROUP BY trace_id HAVING SUM(count) <= ? ORDER BY MAX(state = ?) DESC, MAX(id)"
        )
        values = State.ACCEPTED, State.UNCHECKED, MAX_READABLE_SPANS, State.ACCEPTED
        ends = [self._query(f"{select} {order} LIMIT 3", *values) for order in ("ASC", "DESC")]
        return list(dict.fromkeys(trace for rows in ends for (trace,) in rows))

    def complete(self, signature: str) -> dict[int, Complete]:
        columns = ", ".join(Complete._fields)
        rows = self._query(f"SELECT family, {columns} FROM complete WHERE signature = ?", signature)
        return {row[0]: Complete._make(row[1:]) for row in rows}

    def mark_complete(
        self, signature: str, families: list[Family], counts: dict[int, Complete]
    ) -> None:
        """A family's row is keyed by one of its traces, and so replaces its former self."""
        rows = [(f.trace_id, f.id, signature, *counts[f.id]) for f in families if f.id in counts]
        with self._writing() as db:
            db.executemany("REPLACE INTO complete VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def knows_other_credentials(self, headers: Mapping[str, str]) -> bool:
        known = self._query("SELECT salt, fingerprint FROM credentials")
        changed = any(_fingerprint(headers, salt) != fingerprint for salt, fingerprint in known)
        return changed and bool(self.requests(State.ACCEPTED, State.UNCHECKED))

    def remember_credentials(self, headers: Mapping[str, str]) -> None:
        salt = os.urandom(16)
        with self._writing() as db:
            db.execute("DELETE FROM credentials")
            db.execute("INSERT INTO credentials VALUES (?, ?)", [salt, _fingerprint(headers, salt)])


class _Row(NamedTuple):
    """A request's spans, made ready outside the lock."""

    blob: bytes
    traces: list[str]
    pools: list[str]
    facts: tuple[object, ...]

    @classmethod
    def of(cls, spans: "pl.DataFrame") -> "_Row":
        import polars as pl

        plain = pl.CompatLevel.oldest()
        blob = (
            spans[list(COLUMNS)].write_ipc(None, compression="lz4", compat_level=plain).getvalue()
        )
        facts = spans.height, spans["called"].min(), spans["called"].max()
        return cls(blob, spans["trace_id"].unique().to_list(), _pools(spans), facts)

    def insert(self, db: sqlite3.Connection, state: State, at: float) -> int:
        insert = "INSERT INTO requests VALUES (NULL, ?, ?, NULL, ?, ?, ?)"
        request = db.execute(insert, [state, at, *self.facts]).lastrowid or 0
        db.execute(
            "INSERT INTO blobs VALUES (?, ?, ?)", [request, zlib.crc32(self.blob), self.blob]
        )
        db.executemany("INSERT INTO traces VALUES (?, ?)", [(t, request) for t in self.traces])
        db.executemany("INSERT INTO pools VALUES (?, ?)", [(p, request) for p in self.pools])
        return request


def _pools(spans: "pl.DataFrame") -> list[str]:
    """The pools of subagents' calls that these spans are in, or sum up."""
    named = spans["pool"], spans["stands_for"].drop_nulls().explode()
    return list(
        {pool for column in named if column.count() for pool in column.drop_nulls().unique()}
    )


def _delete(db: sqlite3.Connection, request: int) -> None:
    """Its rows in `traces` and `pools` may stay: ids are never used again."""
    db.execute("DELETE FROM requests WHERE id = ?", [request])
    db.execute("DELETE FROM blobs WHERE id = ?", [request])


def _fingerprint(headers: Mapping[str, str], salt: bytes) -> bytes:
    credentials = json.dumps(sorted((name.lower(), value) for name, value in headers.items()))
    return hashlib.pbkdf2_hmac("sha256", credentials.encode(), salt, 5000)


def damaged(file: Path) -> ReplayError:
    return ReplayError(
        f"the ledger {file} is damaged. Restore it from a backup, or move it away: "
        "a backend that can be read back then gets what it lacks, and any other gets everything"
    )
