"""What an upload did."""

from collections.abc import Collection
from typing import NamedTuple

from replay.deliver.ledger import Complete
from replay.store.store import Intake


class Field(NamedTuple):
    key: str
    spans: int
    example: object


class Account(NamedTuple):
    """Counts of spans, unless the name says otherwise."""

    destination: str
    dry_run: bool
    intake: Intake
    sessions: int = 0
    #: In a dry run, what would be sent.
    sent: int = 0
    already_there: int = 0
    #: Not final yet.
    held_back: int = 0
    traced_live: int = 0
    #: Those of them in sessions that this run looked at.
    newly_live: int = 0
    rejected: int = 0
    rejected_earlier: int = 0
    #: Sent before, and different now. They are not sent again.
    changed: int = 0
    #: Sent although they may have been stored already.
    in_doubt: int = 0
    #: Due in traces that could not be read first, to see whether another machine had sent them.
    unchecked: int = 0
    #: Due, but left for the next run.
    unsent: int = 0
    excluded_sessions: int = 0
    requests: int = 0
    #: With the intake's, what keeps `exit_code` from being 0.
    problems: tuple[str, ...] = ()
    exit_code: int = 0
    #: On request, the attributes that a dry run would send.
    fields: tuple[Field, ...] = ()

    @property
    def all_problems(self) -> list[str]:
        return [*self.intake.problems, *self.problems]

    def concluded(self, unseen: Collection[Complete]) -> "Account":
        """With the families that needed no look, and with its exit code."""
        needs_a_person = self.intake.problems or self.rejected
        return self._replace(
            sessions=self.sessions + sum(family.sessions for family in unseen),
            already_there=self.already_there + sum(family.spans for family in unseen),
            traced_live=self.traced_live + sum(family.live for family in unseen),
            rejected_earlier=self.rejected_earlier + sum(family.set_aside for family in unseen),
            excluded_sessions=self.excluded_sessions + sum(family.excluded for family in unseen),
            exit_code=1 if needs_a_person else self.exit_code or int(bool(self.problems)),
        )

    def summary(self) -> dict[str, object]:
        fields, intake = self._asdict(), self.intake
        del fields["intake"], fields["newly_live"]
        return {
            "files": intake.files,
            "files_read": intake.files_read,
            "files_skipped": intake.files_skipped,
            "lines_skipped": intake.lines_skipped,
            **fields,
            "problems": self.all_problems,
            "fields": [field._asdict() for field in self.fields],
        }
