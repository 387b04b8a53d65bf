"""Groups copies into families: the sessions that must be rebuilt together.

Copies are kin if they are one session, if one names the other as its parent, or if they hold the
same call. A family's id is a hash of its members, so it changes whenever their spans might.
"""

import hashlib
import sqlite3
from array import array
from collections import defaultdict

import polars as pl
import pyarrow as pa


def assign_families(catalog: sqlite3.Connection) -> None:
    copies = catalog.execute("SELECT id, family, ties, calls FROM copies ORDER BY id").fetchall()
    leaders = list(range(len(copies)))

    def leader(member: int) -> int:
        while leaders[member] != member:
            leaders[member] = member = leaders[leaders[member]]
        return member

    holders: dict[str, int] = {}
    pairs = _pairs_that_share_a_call([calls for *_, calls in copies])
    for member, (_, _, ties, _) in enumerate(copies):
        pairs += [(member, holders.setdefault(tie, member)) for tie in ties.split()]
    for one, other in pairs:
        leaders[leader(one)] = leader(other)

    members = defaultdict(list)
    for member, copy in enumerate(copies):
        members[leader(member)].append(copy)
    for family in members.values():
        digest = hashlib.sha256(array("q", [copy for copy, *_ in family])).digest()
        family_id = int.from_bytes(digest[:8]) >> 1
        if moved := [(family_id, copy) for copy, was, *_ in family if was != family_id]:
            catalog.executemany("UPDATE copies SET family = ? WHERE id = ?", moved)


def _pairs_that_share_a_call(calls: list[bytes]) -> list[tuple[int, int]]:
    data = b"".join(calls)
    ties = pl.Series(pa.Array.from_buffers(pa.int64(), len(data) // 8, [None, pa.py_buffer(data)]))
    ends = pl.Series([len(blob) // 8 for blob in calls], dtype=pl.Int64).cum_sum()
    ordered = ties.sort()  # far leaner than `is_duplicated`, and nearly in order already
    shared = ties.is_in(ordered.filter(ordered == ordered.shift()).implode()).arg_true()
    holders = pl.DataFrame({"tie": ties[shared], "member": ends.search_sorted(shared, "right")})
    return holders.select("member", first=pl.min("member").over("tie")).unique().rows()
