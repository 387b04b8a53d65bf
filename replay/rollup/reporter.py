"""The questions that can be asked of one job's sessions."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from replay.errors import UsageError
from replay.job import Job
from replay.keys import KEYS, label_name
from replay.rollup import health, listing, usage, waste
from replay.rollup.prices import Prices
from replay.rollup.query import Query
from replay.rollup.usage import Budget, Layout
from replay.teams.attribution import require_known

if TYPE_CHECKING:
    from replay.rollup.tree import Tree


class Reporter:
    """Reports on one snapshot of the sessions.

    `by`, `sort`, `top` and `compare` are as `replay report` takes them.
    """

    def __init__(self, job: Job, prices: Prices | None) -> None:
        self.job, self.intake, self.query = job, job.intake, Query(job, prices)
        self._require_known(job.where.names)

    def usage(
        self, *by: str, sort: str | None = None, top: int | None = None, compare: bool = False
    ) -> usage.Usage:
        layout = self._layout(by, sort, top, compare)
        return usage.grouped(self.query, usage.usage_fields(self.query), layout)

    def health(
        self, *by: str, sort: str | None = None, top: int | None = None, compare: bool = False
    ) -> health.Health:
        return health.health(self.query, self._layout(by, sort, top, compare))

    def waste(
        self, *by: str, sort: str | None = None, top: int | None = None, compare: bool = False
    ) -> waste.Waste:
        return waste.waste(self.query, self._layout(by, sort, top, compare))

    def budget(self, limit: float) -> Budget:
        return usage.budget(self.query, limit)

    def listing(
        self,
        grep: str | None = None,
        sort: str | None = None,
        top: int | None = None,
        with_text: bool = False,
    ) -> listing.Listing:
        """The rows of `replay list`. Titles and matching lines come only `with_text`."""
        return listing.listing(self.query, grep, sort, _checked(top), with_text)

    def tree(self, session: str, with_text: bool = False) -> "Tree":
        """One session's tree. `session` is a unique prefix of an id, or `last`."""
        from replay.rollup.tree import tree

        return tree(self.query, listing.find_session(self.query, session), with_text)

    def _layout(
        self, by: Sequence[str], sort: str | None, top: int | None, compare: bool
    ) -> Layout:
        self._require_known(keys := tuple(dict.fromkeys(map(label_name, by))))
        if sort and not keys:
            raise UsageError("--sort orders the rows of --by KEYS, and there are none")
        return Layout(keys, sort and label_name(sort), _checked(top), compare)

    def _require_known(self, keys: Collection[str]) -> None:
        if not set(keys) <= {*KEYS, "trace_id"}:
            require_known(keys, self.query.labels)


def _checked(top: int | None) -> int | None:
    if top is not None and top < 0:
        raise UsageError("--top is a number of rows, or 0 for all")
    return top
