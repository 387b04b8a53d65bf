"""Gives a batch's spans their fates. Where the backend can be read, it is the authority."""

import polars as pl

from replay.deliver import plan
from replay.deliver.ledger import COLUMNS, State
from replay.deliver.plan import Fate, is_fate
from replay.deliver.readback import Reader, Reading
from replay.deliver.scope import Scope

_STORED = {"trace_id": pl.String, "span_id": pl.String, "start": pl.Int64, "tokens": pl.Int64}


class Planner:
    """For one pass. Its batches share no span, so its own requests need not be looked up."""

    def __init__(self, scope: Scope, reader: Reader | None) -> None:
        self._ledger, self._stays = scope.ledger, scope.stays
        self._reader, self._include_live = reader, scope.terms.include_live
        self._up_to = self._ledger.last_request()
        #: What reading the latest batch gave.
        self.readings: dict[str, Reading] = {}

    @property
    def unread(self) -> list[str]:
        """The traces of the latest batch whose reading failed."""
        return [trace for trace, reading in self.readings.items() if reading is None]

    def for_upload(self, spans: pl.DataFrame, resend_up_to: int | None) -> pl.DataFrame:
        """Only traces with something due are read. A resend forgets the requests up to one."""
        spans, history = self._with_history(spans)
        if resend_up_to is not None:
            history = plan.forgetting(history, pl.col("request") <= resend_up_to)
        planned = self._fates(spans, history)
        stored = self._read(planned, is_fate(Fate.SEND))
        return self._with_findings(spans, planned, history, stored, adopt=resend_up_to is None)

    def for_verify(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Every trace is read, and the ledger is not believed about a span that is not there."""
        spans, history = self._with_history(spans)
        stored = self._read(spans, pl.col("final"))
        sent = set(history.filter(plan.is_delivered)["trace_id"])
        if self._reader and any(self.readings.get(trace) == {} for trace in sent):
            self.readings = self._reader.trusted(self.readings)
        ours, there = spans["span_id"].implode(), stored["span_id"].implode()
        history = plan.forgetting(
            history, pl.col("span_id").is_in(ours) & ~pl.col("span_id").is_in(there)
        )
        return self._with_findings(spans, self._fates(spans, history), history, stored)

    def _with_history(self, spans: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        spans = plan.with_ledger_columns(spans)
        return spans, self._ledger.history(spans, self._up_to)

    def _fates(self, spans: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
        return plan.with_fates(spans, history, self._include_live)

    def _read(self, spans: pl.DataFrame, wanted: pl.Expr) -> pl.DataFrame:
        if self._reader:
            traces = spans.group_by("trace_id", maintain_order=True).agg(
                pl.len(), read=wanted.any()
            )
            self.readings = self._reader.read(dict(traces.filter("read").drop("read").iter_rows()))
        stored = [
            (trace, span_id, *span)
            for trace, reading in self.readings.items()
            for span_id, span in (reading or {}).items()
        ]
        return pl.DataFrame(stored, _STORED, orient="row")

    def _with_findings(
        self,
        spans: pl.DataFrame,
        planned: pl.DataFrame,
        history: pl.DataFrame,
        stored: pl.DataFrame,
        adopt: bool = True,
    ) -> pl.DataFrame:
        if stored.height:
            live = plan.seen_live(planned, stored, history)
            findings = {} if self._include_live else {State.LIVE: live}
            if adopt:
                others = planned.join(live, on="span_id", how="anti")
                findings[State.ACCEPTED] = plan.adopted(others, stored)
            found = [(state, entries.select(COLUMNS)) for state, entries in findings.items()]
            self._ledger.replace(
                None, [(state, part) for state, f in found for part in f.partition_by("trace_id")]
            )
            entered = [entries.with_columns(state=pl.lit(state.value)) for state, entries in found]
            history = pl.concat([history, *entered], how="diagonal")
            planned = self._fates(spans, history)
        if self._stays is None:
            return planned
        read = [trace for trace, reading in self.readings.items() if reading is not None]
        return plan.with_presumed_live(planned, self._stays, read)
