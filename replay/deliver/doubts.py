"""Clears up what earlier requests left open, before anything is sent."""

import polars as pl

from replay.deliver.destination import MAX_READABLE_SPANS
from replay.deliver.ledger import Ledger, Request, State
from replay.deliver.readback import Reader, Reading
from replay.runtime.watcher import Watcher

REQUESTS_AT_A_TIME = 200


def clear_up(
    ledger: Ledger, reader: Reader | None, requests: list[Request], watcher: Watcher
) -> None:
    """Read the requests back, and mark their missing spans for sending."""
    if requests and reader:
        reader.wait_for_storing(max(request.at for request in requests))
    gaps = 0
    with watcher.stage("Reading back", len(requests)) as advance:
        for first in range(0, len(requests), REQUESTS_AT_A_TIME):
            some = {r: ledger.spans_of(r.id) for r in requests[first : first + REQUESTS_AT_A_TIME]}
            sizes = ledger.sizes({trace for spans in some.values() for trace in spans["trace_id"]})
            readings = reader.trusted(reader.read(sizes)) if reader else {}
            for request, spans in some.items():
                gaps += _enter_finding(ledger, request, spans, readings, sizes)
            advance(len(some))
    if gaps:
        watcher.note(f"The backend lacks {gaps:,} spans that it had accepted. They are due again")


def _enter_finding(
    ledger: Ledger,
    request: Request,
    spans: pl.DataFrame,
    readings: dict[str, Reading],
    sizes: dict[str, int],
) -> int:
    """Returns how many accepted spans turned out to be missing."""
    traces = spans["trace_id"].unique()
    if any(readings.get(trace) is None for trace in traces):
        if request.state == State.DOUBT:  # losing is worse than doubling
            ledger.replace(request, [(State.BLIND_RETRY, spans)])
        elif all(sizes[trace] > MAX_READABLE_SPANS for trace in traces):
            ledger.replace(request, [(State.ACCEPTED, spans)])
        return 0
    there = pl.col("span_id").is_in([span for trace in traces for span in readings[trace] or ()])
    if request.state == State.DOUBT:
        # A root that is there may be the one sent before it.
        there &= ~(pl.col("again") & pl.col("covers").is_not_null())
    missing = spans.filter(~there)
    fate = State.RETRY if request.state == State.DOUBT else State.GAP
    ledger.replace(request, [(State.ACCEPTED, spans.filter(there)), (fate, missing)])
    return missing.height if fate == State.GAP else 0
