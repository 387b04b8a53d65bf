"""What an upload did."""

from typing import TYPE_CHECKING, NamedTuple

from replay.errors import ReplayError
from replay.store.store import Intake

if TYPE_CHECKING:
    from replay.otlp.fields import Field


class UploadResult(NamedTuple):
    """The outcome of an upload. Numbers count spans, unless the name says otherwise."""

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
    #: Not known to be there just once: sent again after a lost reply, still in doubt, or set aside.
    in_doubt: int = 0
    #: Twice in doubt, and waiting for a person.
    set_aside: int = 0
    #: Waiting for a read that failed.
    unchecked: int = 0
    #: Due, but left for the next run.
    unsent: int = 0
    #: Those of them whose sessions another project of the backend holds.
    elsewhere: int = 0
    #: Traces of over 1,000 spans that this run sent to.
    large_traces: int = 0
    excluded_sessions: int = 0
    requests: int = 0
    read_back: bool = False
    #: Where a person can look at the project.
    url: str | None = None
    #: Warnings of what a change of settings has meant. They are shown even with `--quiet`.
    warnings: tuple[str, ...] = ()
    #: These and the intake's problems keep `exit_code` from being 0.
    problems: tuple[str, ...] = ()
    exit_code: int = 0
    #: On request, the attributes that a dry run would send.
    fields: tuple["Field", ...] = ()

    @property
    def all_problems(self) -> list[str]:
        return [*self.intake.problems, *self.problems]

    @property
    def is_worth_telling(self) -> bool:
        """Whether to show the result even with `--quiet`."""
        return bool(self.exit_code or self.in_doubt or self.unchecked or self.newly_live)

    def ended_by(self, error: ReplayError | None) -> "UploadResult":
        """Returns the result with its exit code set, and with `error`, if any, as a problem.

        A problem that needs a person decides the code before an error that may pass.
        """
        code = 1 if self.all_problems else error.exit_code if error else 0
        problems = (*self.problems, str(error)) if error else self.problems
        return self._replace(problems=problems, exit_code=code)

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
