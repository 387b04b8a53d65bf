"""The waste report: what cache misses, loops and recovery from errors cost. See `findings`."""

from typing import NamedTuple

from replay.rollup.fields import Row
from replay.rollup.query import ALL_TOKENS, Query, count, dollars
from replay.rollup.usage import Layout, Usage, cost_fields, estimate_fields, grouped, in_order

CAUSES = ("idle", "model_change", "other")
HEADS = ("cache_miss", "loop", "recovery")
WORST = 10
IS_MISS = "read_rate NOT NULL"
_IS_WHOLLY_WASTED = "(loops OR recovers)"
IS_FINDING = "(miss NOT NULL OR loops OR recovers)"


class Waste(NamedTuple):
    usage: Usage
    #: The worst, over all and under each head.
    sessions: list[Row]
    prompts: list[Row]


def whole_calls(query: Query, head: str, which: str) -> dict[str, str]:
    """The fields of a head under which all of a call's cost is counted."""
    return {
        f"{head}_calls": count("model_calls", which),
        f"{head}_cost": dollars(query.spend, which),
        f"{head}_unpriced_tokens": count(ALL_TOKENS, f"{which} AND {query.is_unpriced}"),
    }


def waste_fields(query: Query) -> dict[str, str]:
    """The SQL of the waste report's fields.

    A call may stand under several heads, and counts once in `waste_*`.
    """
    missed, unpriced = _miss_cost(query), f"missed_unpriced * NOT ({query.is_rated})"
    wasted = f"IIF({_IS_WHOLLY_WASTED}, {query.spend}, IIF({IS_MISS}, {missed}, 0))"
    whole = f"{ALL_TOKENS} * ({query.is_unpriced})"
    causes = {cause: f"{IS_MISS} AND miss = '{cause}'" for cause in CAUSES}
    return {
        "waste_calls": count("model_calls", f"{_IS_WHOLLY_WASTED} OR {IS_MISS}"),
        "waste_cost": dollars(wasted),
        "waste_unpriced_tokens": count(
            f"IIF({_IS_WHOLLY_WASTED}, {whole}, {unpriced} * ({IS_MISS}))"
        ),
        "cache_miss_calls": count("model_calls", IS_MISS),
        "cache_miss_cost": dollars(missed, IS_MISS),
        "cache_miss_unpriced_tokens": count(unpriced, IS_MISS),
        **{
            f"cache_miss_{name}_calls": count("model_calls", is_it)
            for name, is_it in causes.items()
        },
        **{f"cache_miss_{name}_cost": dollars(missed, is_it) for name, is_it in causes.items()},
        **whole_calls(query, "loop", "loops"),
        **whole_calls(query, "recovery", "recovers"),
    }


def _miss_cost(query: Query) -> str:
    recorded = "MAX(ROUND(missed_picodollars - missed_unrated * read_rate), 0)"
    if not query.prices:
        return recorded
    kinds = "uncached_input_tokens", "cache_write_tokens", "cache_write_1h_tokens"
    paid = f"({' + '.join(f'{kind} * per_{kind}' for kind in kinds)}) / ({' + '.join(kinds[:2])})"
    return (
        f"IFNULL(ROUND(missed_tokens * MAX({paid} - per_cache_read_tokens, 0) * 1e12), {recorded})"
    )


def waste(query: Query, layout: Layout) -> Waste:
    fields = waste_fields(query)
    shares = {
        f"{head}_share": f"{fields[f'{head}_cost']} / {dollars(query.spend)}"
        for head in ("waste", *HEADS)
    }
    spend = {
        "model_calls": count("model_calls"),
        "total_tokens": count(ALL_TOKENS),
        **cost_fields(query),
    }
    usage = grouped(query, spend | fields | shares, layout, in_detail=True, lead="waste")
    session = "session", "trace_id", "repo"
    period, top = layout.period(query.job.selection), None if layout.by else layout.top
    fields |= estimate_fields(query)
    worst = (
        _worst(query.rows(fields, keys, in_detail=True, only=IS_FINDING, period=period), top)
        for keys in (session, (*session, "prompt_index"))
    )
    return Waste(usage, *worst)


def _worst(rows: list[Row], top: int | None) -> list[Row]:
    """The `top` rows by waste, or else the worst over all and the worst few under each head."""
    rows = in_order([row for row in rows if row["waste_calls"]], ["waste_calls"], "waste_calls")
    rows = in_order(rows, ["waste_cost"], "waste")
    if top:
        return rows[:top]
    kept = {id(row) for row in rows[:WORST]}
    for head in HEADS:
        behind = [row for row in rows if row[f"{head}_calls"]]
        kept.update(map(id, in_order(behind, [f"{head}_cost"], f"{head}_cost")[:3]))
    return [row for row in rows if id(row) in kept]
