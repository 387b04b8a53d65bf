"""The questions that can be asked of one job's sessions."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from replay.job import Job
from replay.keys import CALL_KEYS, KEYS, PERIODS, label_name
from replay.rollup.filters import resolve_filters, session_keys
from replay.rollup.prices import Prices
from replay.rollup.usage import Usage, usage
from replay.teams.attribution import Keys, require_known

if TYPE_CHECKING:
    from replay.rollup.health import Health
    from replay.rollup.tree import Tree

#: The cached facts have these as they are. The other keys are worked out for each session.
_STATED = (*PERIODS, *CALL_KEYS, "session", "agent", "trace_id")


class Reporter:
    def __init__(self, job: Job, prices: Prices | None) -> None:
        self.job, self.intake, self._prices = job, job.intake, prices
        self.require_known(job.where.names)
        self._where = resolve_filters(job, self._sessions if job.where.session_keys else {})

    def usage(self, *by: str) -> Usage:
        by = tuple(dict.fromkeys(map(label_name, by)))
        self.require_known(worked_out := [key for key in by if key not in _STATED])
        sessions = self._sessions if worked_out else {}
        return usage(self.job, by, self._where, self._prices, worked_out, sessions)

    def health(self) -> "Health":
        from replay.rollup.health import health

        return health(self.job, self._where)

    def tree(self, session: str) -> "Tree":
        """`session` is a unique prefix of an id, or `last`."""
        from replay.rollup.tree import find_session, trees

        self.job.where.require_whole_sessions()
        return trees(self.job, [find_session(self.job, session, self._where)])[0]

    @property
    def labels(self) -> set[str]:
        """The names that a session, the config file or the people file has."""
        named = {key for keys in self._sessions.values() for key in keys}
        return {*named, *self.job.config.labels, *self.job.people.columns} - set(KEYS)

    def require_known(self, keys: Collection[str]) -> None:
        if not set(keys) <= set(KEYS):
            require_known(keys, self.labels)

    @cached_property
    def _sessions(self) -> dict[str, Keys]:
        return session_keys(self.job)
