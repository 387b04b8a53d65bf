"""Settles the ledger's open requests. A backend that can be read back is the authority."""

import time
from collections import Counter
from collections.abc import Iterator

import polars as pl

from replay.deliver.backends.base import Wanted
from replay.deliver.destination import Destination
from replay.deliver.ledger import Request, State
from replay.deliver.plan import among, is_grown_root
from replay.deliver.readback import Reader
from replay.model import spans as table
from replay.model.columns import TEXT, WHOLE, typed
from replay.runtime.watcher import Watcher

col = pl.col
REQUESTS_AT_A_TIME = 250
MAX_ATTEMPTS = 2
NOTHING_STORED = pl.DataFrame(schema=typed(TEXT, "trace_id span_id") | typed(WHOLE, "start tokens"))


def reconcile(
    destination: Destination, requests: list[Request], watcher: Watcher, deadline: float
) -> Counter[State]:
    """Settles open requests, and returns how many of their spans are in each state."""
    if destination.reads_back:
        outcomes = list(_read_back(destination, requests, watcher, deadline))
    else:
        outcomes = [_after_failing(request, State.SET_ASIDE) for request in requests]
        destination.ledger.move(outcomes)
    found: Counter[State] = Counter()
    for request in outcomes:
        found[request.state] += request.spans
    return found


def _after_failing(request: Request, at_last: State) -> Request:
    return request._replace(state=State.DUE if request.attempts < MAX_ATTEMPTS else at_last)


def _read_back(
    destination: Destination, requests: list[Request], watcher: Watcher, deadline: float
) -> Iterator[Request]:
    """Reads the requests back until each is settled or time is up, and yields their states.

    A listed span is stored. One that is not listed is missing once it can no longer arrive.
    """
    storing, now = destination.backend.storing_seconds, time.time()
    waiting = [request._replace(at=min(request.at, now)) for request in requests]
    has_waited, moved_at, gaps = False, 0.0, 0
    while True:
        looking, waiting = waiting, []
        with watcher.stage("Reading back", len(looking)) as advance:
            for first in range(0, len(looking), REQUESTS_AT_A_TIME):
                some, began = looking[first : first + REQUESTS_AT_A_TIME], time.time()
                stored, absent, unread = _sorted_by_reading(destination, some)
                if stored and has_waited:  # a queue is draining, and the rest may be behind in it
                    moved_at = began
                absent = [r._replace(at=max(r.at, moved_at - r.on_its_way)) for r in absent]
                waiting += [r for r in absent if began < r.at + r.on_its_way + storing]
                missing = [r for r in absent if began >= r.at + r.on_its_way + storing]
                missing = [_as_missing(destination, request) for request in missing]
                gaps += sum(r.spans for r in missing if r.state != State.SET_ASIDE)
                destination.ledger.move(missing, "sent, and then not listed")
                yield from (*stored, *missing, *unread)
                advance(len(some))
        if not waiting or destination.reader.failure or time.time() + storing / 6 > deadline:
            break
        if not has_waited:
            seconds = max(r.at + r.on_its_way for r in waiting) + storing - time.time()
            why = destination.ledger.last_note(State.DOUBT) or "accepted just now"
            watcher.note(f"Waiting up to {max(seconds, 1):.0f} s for spans to be stored ({why})")
        has_waited = True
        time.sleep(storing / 6)
    if gaps:
        watcher.note(f"The backend lacks {gaps:,} spans of earlier requests. They are due again")
    yield from waiting


def _as_missing(destination: Destination, request: Request) -> Request:
    """Returns the request in the state that it gets when the backend does not list its spans.

    A request in doubt that turns out never to have arrived does not count as an attempt.
    """
    if request.state == State.ACCEPTED:
        return _after_failing(request, State.REJECTED)
    since = destination.reader.lists_since
    if (
        since
        and request.attempts
        and (destination.ledger.spans_of(request.id)["start"] < since).any()
    ):
        # The backend does not list spans this old, so their absence shows nothing.
        return request._replace(state=State.SET_ASIDE)
    earlier_attempts = max(request.attempts - 1, 0)
    return request._replace(state=State.DUE, attempts=min(earlier_attempts, MAX_ATTEMPTS - 1))


def _sorted_by_reading(
    destination: Destination, requests: list[Request]
) -> tuple[list[Request], list[Request], list[Request]]:
    """Reads the requests back once, and splits them into stored, absent and unread.

    The stored ones are entered so in the ledger.
    """
    ledger = destination.ledger
    spans = pl.concat(
        ledger.spans_of(request.id).with_columns(
            request=pl.lit(request.id),
            is_sure=request.state == State.ACCEPTED,
            is_ours=request.attempts > 0,
        )
        for request in requests
    )
    listed, unread_traces = read(destination.reader, spans.with_columns(table.sent_in, end="start"))
    # A root that is listed may be the one sent before it, unless it came with something new.
    is_listed = among("span_id", listed)
    is_too_old = col("start") < destination.reader.lists_since
    has_arrived = col("is_sure") | (is_listed & ~is_grown_root).any().over("request")
    spans = spans.with_columns(
        found=(is_listed & has_arrived) | (col("is_sure") & col("is_ours") & is_too_old),
        unread=table.sent_in.is_in(unread_traces),
    )
    lacking = spans.filter((~col("found")).any().over("request"))
    incomplete = lacking.partition_by("request", as_dict=True)
    stored, absent, unread = [], [], []
    for request in requests:
        if (own := incomplete.get((request.id,))) is None:
            stored.append(request._replace(state=State.STORED))
        elif own["unread"].any():
            unread.append(request)
        elif (found := own.filter("found")).height:
            absent.append(ledger.split(request, found, own.filter(~col("found"))))
            stored.append(request._replace(state=State.STORED, spans=found.height))
        else:
            absent.append(request)
    ledger.move(stored)
    return stored, absent, unread


def read(reader: Reader, spans: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Reads the spans' `sent_in` traces. Returns the stored spans, and the unread traces' ids."""
    session = [pl.min("session_id").fill_null("")] if "session_id" in spans.columns else []
    traces = spans.group_by("sent_in").agg(
        pl.min("start"), pl.max("end"), col("span_id").unique(maintain_order=True), *session
    )
    stored, unread = reader.read(
        [Wanted(*row) for row in traces.sort("start", "sent_in").iter_rows()]
    )
    return pl.DataFrame(stored, NOTHING_STORED.schema, orient="row").unique("span_id"), sorted(
        unread
    )
