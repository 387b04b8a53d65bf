"""An upload with work to do: rounds of reading back and sending, until nothing is in doubt."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from replay.deliver import plan
from replay.deliver.destination import Destination
from replay.deliver.ledger import Request, State
from replay.deliver.plan import in_state
from replay.deliver.planner import Planner
from replay.deliver.progress import Progress
from replay.deliver.reconcile import reconcile
from replay.deliver.result import UploadResult
from replay.deliver.select import outgoing
from replay.deliver.send import SpanSender, first_trace
from replay.errors import ReplayError, TryLater
from replay.job import Job
from replay.model import spans as table
from replay.otlp.fields import Field, fields_of
from replay.selection import DAY_MS
from replay.teams.attribution import NO_USER


class UploadRun:
    def __init__(self, job: Job, destination: Destination, progress: Progress) -> None:
        self._job, self._destination, self._progress = job, destination, progress
        self._backend, self._ledger = destination.backend, destination.ledger
        self._options = destination.options
        #: The ledger's requests up to this one were made by earlier runs.
        self._earlier = self._ledger.last_request()
        self._is_first = not self._ledger.has_deliveries()
        self._oldest_due = math.inf
        self._is_anonymous = False
        #: How many spans reconciling has put into each state.
        self._found: Counter[State] = Counter()
        #: The sessions that each other project of the backend holds.
        self._elsewhere: dict[str, set[str]] = {}
        self.sender = SpanSender(job, destination, progress.moved)

    def upload(self) -> UploadResult:
        fields: list[Field] = []
        stopped = None
        try:
            if self._options.dry_run:
                lists = self._options.list_fields
                due = (spans if lists else spans.clear() for spans in self._due_spans())
                fields = fields_of(due, self._backend.call_attributes())
            else:
                self._deliver()
        except ReplayError as error:
            stopped = error
        result, sender = self._progress.result(), self.sender
        if result.sent:
            age = (time.time() * 1000 - self._oldest_due) / DAY_MS
            for advice in self._backend.advice(age, self._is_first):
                self._job.watcher.note(advice)
        rejected = sender.rejected + self._found[State.REJECTED]
        unread = self._found[State.ACCEPTED]
        would_release = self._options.dry_run and self._options.set_aside == "resend"
        released = would_release * (result.set_aside + result.rejected_earlier)
        return result._replace(
            sent=max(result.sent - sender.partly_rejected, 0) + released,
            rejected=rejected + sender.partly_rejected,
            rejected_earlier=max(result.rejected_earlier - rejected, 0),
            in_doubt=result.in_doubt + sender.resent_in_doubt,
            unchecked=result.unchecked + unread,
            requests=sender.requests,
            warnings=result.warnings + (NO_USER,) * (self._is_first and self._is_anonymous),
            problems=tuple(self.problems()),
            fields=tuple(fields),
        ).ended_by(stopped)

    def problems(self) -> Iterator[str]:
        yield from dict.fromkeys(self.sender.problems)
        for holder, sessions in self._elsewhere.items():
            yield (
                f"{self._backend.title} has {len(sessions):,} of these sessions in {holder}, and"
                " lets no other take them. They were not sent. Upload to that one, delete them"
                " there, or leave them out with --since"
            )
        if count := self._found[State.REJECTED]:
            yield (
                f"{count:,} spans were accepted twice, and never stored. Check the backend's"
                " retention. `--set-aside resend` sends them once more"
            )
        if count := self._found[State.SET_ASIDE]:
            latest = self._ledger.spans_of(self._ledger.requests(State.SET_ASIDE)[-1].id)
            yield (
                f"{count:,} spans are set aside: no reply said whether they were stored, and they"
                f" cannot be read back ({self._ledger.last_note(State.SET_ASIDE)}). Look for span"
                f" {latest['span_id'][-1]} of trace {first_trace(latest[-1:])}. If it is missing,"
                " upload with `--set-aside resend`, or else with `--set-aside dismiss`"
            )

    def connect(self, may_send: bool = True) -> bool:
        """Makes sure that the ledger is this project's. False if there is no such project yet."""
        destination = self._destination
        is_unlisted = destination.knows_project and not destination.reader.find_project()
        if is_unlisted and not (may_send and self._make_project()):
            return False
        destination.confirm(self._earlier)
        if not self.sender.requests:
            destination.inherit()
            self._earlier = self._ledger.last_request()
        return True

    def sendable(self, due: pl.DataFrame) -> pl.DataFrame:
        """The due spans, without those that wait for a read or that another project holds.

        The latter are noted for `problems`.
        """
        for holder, session in due.select("holder", "trace_id").drop_nulls().unique().iter_rows():
            self._elsewhere.setdefault(holder, set()).add(session)
        return due.filter(~pl.col("unread"), pl.col("holder").is_null())

    def reconcile(self, requests: list[Request], deadline: float = math.inf) -> Counter[State]:
        found = reconcile(self._destination, requests, self._job.watcher, deadline)
        self._found += found
        return found

    def planner(self) -> Planner:
        reads = self._destination.reads_back and not self._options.dry_run
        reader = self._destination.reader if reads else None
        return Planner(self._destination, reader, self._progress.stays, self._earlier)

    def _deliver(self) -> None:
        destination = self._destination
        if not self.connect():  # nothing is due, but the sessions are to be counted
            self._rounds()
            return
        self._take_up_set_aside()
        self.reconcile([r for r in destination.open_requests() if r.id <= self._earlier])
        if not destination.read_failure:
            destination.remember_secrets()
        try:
            self._rounds()
        finally:
            if self.sender.accepted or not self.sender.requests:  # not by a run that only failed
                destination.remember_read_back()
        if destination.read_failure:
            raise destination.read_failure

    def _take_up_set_aside(self) -> None:
        ledger, choice = self._ledger, self._options.set_aside
        if choice == "dismiss":
            ledger.move(r._replace(state=State.ACCEPTED) for r in ledger.requests(State.SET_ASIDE))
            ledger.dismiss_rejections()
        elif choice:
            waiting = ledger.requests(State.SET_ASIDE, State.REJECTED)
            ledger.move(r._replace(state=State.DUE, attempts=min(r.attempts, 1)) for r in waiting)

    def _rounds(self) -> None:
        """Sends what is due and settles the requests in doubt, in rounds, until none is left.

        The rounds go on while anything arrives, and for `retry_for` seconds after that.
        """
        sender, retry_for = self.sender, self._options.retry_for
        moved_at = time.time()
        while True:
            accepted = sender.accepted
            try:
                sender.send(self._due_spans())
            finally:
                with suppress(ReplayError):  # only a short cut for later runs
                    self._progress.save()
            doubts = [r for r in self._ledger.requests(State.DOUBT) if r.id > self._earlier]
            if not doubts:
                return
            has_moved = sender.accepted > accepted
            moved_at = time.time() if has_moved else moved_at
            found = self.reconcile(doubts, moved_at + retry_for)
            if found[State.STORED] == found.total():
                sender.max_doubts *= 4  # the backend stores what it is sent, whatever it answers
            if found[State.STORED] or found[State.SET_ASIDE]:
                moved_at = time.time()
            elif not has_moved and (found[State.DOUBT] or time.time() > moved_at + retry_for):
                raise TryLater(
                    f"{self._backend.address}: {sender.doubt}. {found.total():,} spans are in"
                    " doubt, and the next run takes them up"
                )

    def _due_spans(self) -> Iterator[pl.DataFrame]:
        """Plans each batch, and yields its spans to send.

        Spans on their last attempt come last, so that they wait for the backend without holding up
        others.
        """
        options, progress, last_attempts = self._options, self._progress, []
        planner = self.planner()
        for batch in outgoing(self._job, progress.unfinished(), options.settle, "Uploading"):
            spans = planner.for_upload(batch.spans, options.resend)
            progress.planned(plan.counts(spans, batch.families, batch.excluded), batch.out_of_range)
            due = self.sendable(spans.filter(in_state(State.DUE)))
            oldest = due.select(pl.col("start").filter(~pl.col("again")).min()).item()
            self._oldest_due = min(self._oldest_due, oldest or math.inf)
            self._is_anonymous |= due["user"].has_nulls()
            if due["was_tried"].any() and not self._destination.reads_back:
                last_attempts.append(due.filter("was_tried"))
                due = due.filter(was_tried=False)
            yield due
        yield from last_attempts

    def _make_project(self) -> bool:
        """Creates the project. Returns False if that takes a span, and none is due.

        It asks the backend, or else sends one root, which has no usage to double, and waits for the
        project to be listed. A project of another workspace takes spans too, but is never listed.
        """
        if self._destination.reader.make_project():
            return True
        planner, sender = self.planner(), self.sender
        batches = outgoing(self._job, self._job.families(), self._options.settle, "Uploading")
        planned = (planner.for_upload(batch.spans, resend=True) for batch in batches)
        is_root = table.is_root | (pl.col("by_prompt") & pl.col("prompt_parent_id").is_null())
        roots = (spans.filter(is_root, in_state(State.DUE)) for spans in planned)
        root = next(
            (found.sort(table.is_chat, "start").head(1) for found in roots if found.height), None
        )
        if root is None:
            return False
        self._is_first, self._oldest_due = True, root["start"][0]
        deadline = time.time() + self._options.retry_for
        while True:
            sender.send([root])
            if not (sender.accepted or sender.doubt):
                raise ReplayError(f"{self._backend}: the project could not be made")
            if self._destination.reader.await_project():
                return True
            if sender.accepted:
                raise ReplayError(
                    f"{self._backend} accepted a span, but does not list the project. Its name may"
                    " be taken in another workspace: use that workspace's keys, or another name."
                    " Or the read address may be another server's. No more was sent"
                )
            if time.time() > deadline:
                raise TryLater(f"{self._backend.address}: {sender.doubt}. Try again later")
