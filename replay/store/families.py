"""Groups copies into families: the sessions that must be rebuilt together.

Copies are kin if they are one session, if one names the other, if they hold the same call, or if
one's usage entry may repeat the other.
"""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from replay.model.identity import JUST_BEFORE_MS
from replay.model.ids import TIE_BASE
from replay.model.versions import SPAN_RULES
from replay.store.catalog import Kin
from replay.store.records import id_of


def moved_copies(copies: list[Kin]) -> Iterator[tuple[int, int]]:
    """The new family and the id of each copy whose family is not what it was."""
    leaders = list(range(len(copies)))

    def leader(member: int) -> int:
        while leaders[member] != member:
            leaders[member] = member = leaders[leaders[member]]
        return member

    holders: dict[str, int] = {}
    calls, sought = _Ties([c.calls for c in copies]), _Ties([c.sought for c in copies])
    pairs = _pairs_that_share_a_call(calls) + _pairs_that_look_alike(sought, calls)
    for member, copy in enumerate(copies):
        pairs += [(member, holders.setdefault(tie, member)) for tie in copy.ties.split()]
    for one, other in pairs:
        leaders[leader(one)] = leader(other)

    families = defaultdict(list)
    for member, copy in enumerate(copies):
        families[leader(member)].append(copy)
    for members in families.values():
        family = id_of(SPAN_RULES, [member.copy for member in members])
        yield from ((family, member.copy) for member in members if member.family != family)


class _Ties:
    """The call ties of all copies, in one column."""

    def __init__(self, blobs: list[bytes]) -> None:
        data = pl.Series([b"".join(blobs)])
        self._ends = pl.Series([len(blob) // 8 for blob in blobs], dtype=pl.Int64).cum_sum()
        self.all = pl.Series(dtype=pl.Int64)
        if count := sum(map(len, blobs)) // 8:
            self.all = data.bin.reinterpret(dtype=pl.Array(pl.Int64, count)).explode()

    def with_holders(self, which: pl.Series) -> pl.DataFrame:
        rows = which.arg_true()
        return pl.DataFrame(
            {"tie": self.all[rows], "member": self._ends.search_sorted(rows, "right")}
        )


def _pairs_that_share_a_call(calls: _Ties) -> list[tuple[int, int]]:
    ordered = calls.all.sort()  # far leaner than `is_duplicated`, and nearly in order already
    shared = calls.with_holders(
        calls.all.is_in(ordered.filter(ordered == ordered.shift()).implode())
    )
    return shared.select("member", first=pl.min("member").over("tie")).unique().rows()


def _pairs_that_look_alike(sought: _Ties, calls: _Ties) -> list[tuple[int, int]]:
    if sought.all.is_empty():
        return []
    alike = (calls.all % TIE_BASE).is_in((sought.all % TIE_BASE).implode())
    entries, runs = (
        ties.with_columns(tokens=pl.col("tie") % TIE_BASE, stamp=pl.col("tie") // TIE_BASE)
        for ties in (sought.with_holders(sought.all > 0), calls.with_holders(alike))
    )
    age = pl.col("stamp") - pl.col("stamp_right")
    pairs = entries.join(runs, on="tokens").filter(age.is_between(0, JUST_BEFORE_MS))
    return pairs.select("member", "member_right").unique().rows()
