"""The questions that can be asked of one job's sessions."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from replay.job import Job
from replay.rollup.filters import resolve_filters
from replay.rollup.prices import Prices
from replay.rollup.usage import Usage, usage

if TYPE_CHECKING:
    from replay.rollup.health import Health
    from replay.rollup.tree import Tree


class Reporter:
    def __init__(
        self, job: Job, where: Mapping[str, str | Sequence[str]], prices: Prices | None
    ) -> None:
        self.job, self.intake = job, job.intake
        self._where, self._prices = resolve_filters(job, where), prices

    def usage(self, *by: str) -> Usage:
        return usage(self.job, by, self._where, self._prices)

    def health(self) -> "Health":
        from replay.rollup.health import health

        return health(self.job, self._where)

    def tree(self, session: str) -> "Tree":
        """`session` is a unique prefix of an id, or `last`."""
        from replay.rollup.tree import find_session, trees

        return trees(self.job, [find_session(self.job, session)])[0]
