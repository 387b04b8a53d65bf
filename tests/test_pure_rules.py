"""The rules that are plain functions, each on the few rows that show it."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import polars as pl
import pytest

from replay.deliver import plan
from replay.deliver.ledger import State
from replay.deliver.pacing import REQUEST_BYTES, Window
from replay.model import events, spans, summaries
from replay.model.columns import ROW, compacted, declared, earlier_alike, filled_out, tops
from replay.model.entries import SCHEMAS
from replay.model.tokens import TOKENS
from replay.model.versions import SPAN_RULES
from replay.normalize.usage import with_usage
from replay.privacy.forgotten import Forgotten
from replay.privacy.gate import Gate
from replay.schedule.task import Task
from replay.sources.table import Table
from replay.trace import duplicates, ownership, prompts, tables, twins
from replay.trace.finality import Horizon, is_final
from replay.trace.tools import timed_tools


def frame(columns, *rows):
    return declared(pl.DataFrame(rows, infer_schema_length=None), columns)


# Counting


@pytest.mark.parametrize(
    ("stated", "counted"),
    [
        ({"stated_total": 1110}, (1000, 100, 0, 10)),
        ({"stated_total": 1010}, (900, 100, 0, 10)),  # the input had the cache in it
        ({"stated_total": 1500}, (1390, 100, 0, 10)),  # a kind that no field has
        ({"stated_total": 1005}, (1000, 100, 0, 10)),  # too low, for no known reason
        ({"stated_total": 1117, "orchestration_output": 7}, (1000, 100, 0, 17)),
    ],
)
def test_counts_are_corrected_by_the_stated_total(stated, counted):
    call = {"uncached_input_tokens": 1000, "cache_read_tokens": 100, "output_tokens": 10}
    calls = frame(SCHEMAS["messages"] | events.EVENT, call | stated | {"stamp": 1})
    assert with_usage(calls).select(TOKENS).row(0) == counted


@pytest.mark.parametrize(
    ("responses", "repeats"),
    [
        (["a", "a"], [(1, 0)]),
        (["a", "b"], []),
        ([None, "b"], [(1, 0)]),
        (["b", "a", None], [(2, 1)]),
    ],
)
def test_calls_are_one_unless_their_responses_differ(responses, repeats):
    calls = pl.DataFrame({"response": responses}).with_row_index("age")
    calls = calls.with_columns(family=1, fingerprint=7)
    assert duplicates.repeats(calls, "response", "age").rows() == repeats


def test_calls_of_two_families_are_never_one():
    calls = pl.DataFrame({"family": [1, 2], "age": 0, "fingerprint": 7, "response": "a"})
    assert duplicates.repeats(calls, "response", "age").is_empty()


@pytest.mark.parametrize(
    ("known", "left"), [([0, 0], [100, 50]), ([30, 30], [70, 50]), ([120, 120], [0, 30])]
)
def test_a_summary_keeps_what_known_calls_do_not_cover(known, left):
    stated = pl.DataFrame({"stated": [100, 50], "known": known, "own_pool": "p"})
    found = stated.select(summaries.unaccounted(pl.col("stated"), pl.col("known")))
    assert found.to_series().to_list() == left


def test_shrunk_counts_add_up_exactly():
    rng = random.Random(1)
    rows = pl.DataFrame({kind: [rng.randrange(1, 999) for _ in range(200)] for kind in TOKENS})
    rows = rows.with_columns(left=spans.total_tokens * 3 // 7)
    shrunk = rows.with_columns(summaries.shrunk_to(pl.col("left")))
    assert shrunk.select(spans.total_tokens).to_series().equals(rows["left"])
    assert all(shrunk[kind].is_between(0, rows[kind]).all() for kind in TOKENS)


def owners(headers, parents, written):
    """Who made each event that the last session's file holds."""
    sessions = declared(
        pl.DataFrame({"header": headers, "parent": parents}).with_row_index("session"),
        tables.SESSIONS,
    ).with_columns(forked=pl.col("parent").is_not_null(), key=pl.col("session").cast(pl.String))
    copies = frame(tables.COPIES, {"copy": 0, "rank": 0, "recorded": False})
    copies = copies.with_columns(key=pl.lit(sessions["key"][-1]))
    held = pl.DataFrame({"copy": 0, "kind": "Step", "written": written, "recorded": None})
    traced = ownership.traced([held], ownership.holders_of(copies, sessions), sessions)
    return traced["session"].to_list()


def test_an_event_goes_up_a_chain_of_forks_to_the_session_that_was_at_work():
    headers = [10 * number for number in range(100)]
    found = owners(headers, [None, *range(99)], written=[header + 5 for header in headers])
    assert found == [*range(100)]


def test_an_event_stops_at_a_fork_that_is_older_than_it():
    assert owners([0, 50, 20, 90], [None, 0, 1, 2], written=[10, 30, 95]) == [0, 2, 3]


def test_forks_of_each_other_keep_their_events():
    assert owners([50, 60], [1, 0], written=[10]) == [1]


@pytest.mark.parametrize("size", [1, 7, 500])
def test_twins_go_as_slices_come_and_the_best_stays(size):
    rows = pl.DataFrame({"copy": range(300, 0, -1), "id": [*range(10)] * 30, "text": "same"})
    rows = rows.with_columns(text=pl.when(copy=150).then(pl.lit("other")).otherwise("text"))
    kept = twins.gathered(rows.iter_slices(size), key="id", ignoring=["copy"], rank=pl.col("copy"))
    assert {*range(1, 11), 150} <= set(kept["copy"])
    assert kept.height <= (300 if size == 500 else 22)


# Shaping a session

USER, CALLS_A_TOOL = {"is_reply": False}, {"is_reply": True, "stop_reason": "toolUse"}
REPLY = {"is_reply": True, "stop_reason": "stop"}


@pytest.mark.parametrize(
    ("steps", "numbers"),
    [
        ([USER, REPLY, USER, REPLY], [1, 1, 2, 2]),
        ([USER, CALLS_A_TOOL, REPLY], [1, 1, 1]),
        ([USER, CALLS_A_TOOL, USER | {"steering": True}, REPLY], [1, 1, 1, 1]),
        ([USER, REPLY, USER | {"at": 5}, REPLY], [1, 1, 1, 1]),  # typed before the reply had ended
        ([USER, REPLY, REPLY | {"cued": 15}], [1, 1, 2]),
        ([USER, REPLY | {"retried": True}, REPLY | {"cued": 15}], [1, 1, 1]),
        ([USER, CALLS_A_TOOL | {"exited": True}, USER | {"steering": True}], [1, 1, 2]),
        ([USER, REPLY, USER | {"opens": False}], [1, 1, 1]),  # the recorder knows best
    ],
)
def test_what_opens_a_prompt(steps, numbers):
    times = ({"stamp": 10 * n, "at": 10 * n, "written": 10 * n} for n in range(len(steps)))
    rows = ({"session": 0} | time | step for time, step in zip(times, steps, strict=True))
    steps = frame(events.STEP | {"session": ROW, "at": pl.Int64}, *rows)
    no_tools = timed_tools(pl.DataFrame(schema=events.TOOL | {"session": ROW, "at": pl.Int64}))
    found = prompts.timeline(steps, no_tools, pl.DataFrame({"agent": ["pi"]}))
    assert found["prompt"].to_list() == numbers


@pytest.mark.parametrize(
    ("answered", "times"),
    [([130, 150], [(100, 130), (130, 150)]), ([130, 130], [(100, 130), (100, 120)])],
    ids=["in turn", "in parallel"],
)
def test_when_two_tools_ran(answered, times):
    reply = {"session": 0, "stamp": 90, "occurrence": 0, "at": 90, "written": 100, "suffix": ""}
    tools = frame(
        events.TOOL | {"session": ROW, "at": pl.Int64},
        reply | {"position": 0, "duration": 30, "answered": answered[0]},
        reply | {"position": 1, "duration": 20, "answered": answered[1]},
    )
    assert timed_tools(tools).select("start", "end").rows() == times


@pytest.mark.parametrize(
    ("last", "minutes_ago", "final"),
    [
        ({"finished": True}, 29, False),
        ({"finished": True}, 31, True),
        ({"finished": False}, 31, False),
        ({"finished": False}, 24 * 60 + 1, True),
        ({"finished": False, "settled": True}, 0, True),
    ],
)
def test_when_a_sessions_last_prompt_is_final(last, minutes_ago, final):
    prompt = {"session": 0, "settled": None, "last_activity": -minutes_ago * 60_000}
    both = pl.DataFrame([prompt | {"finished": False}, prompt | last])
    found = both.select(is_final(Horizon.at(now=0, settle_minutes=30)))
    assert found.to_series().to_list() == [True, final]


# Delivering


def state_of(*entries, span=None):
    """What a plan makes of one span, given the ledger's entries for it."""
    own = {"trace_id": "t", "span_id": "s", "kind": "turn", "start": 1, "end": 2, "final": True}
    ours = plan.with_ledger_columns(
        frame(spans.FULL_SCHEMA, own | {"rules": SPAN_RULES} | (span or {}))
    )
    history = [
        ours.with_columns(request=number, attempts=1, state=pl.lit(entry["state"].value))
        .with_columns(covers=pl.lit(entry.get("covers"), pl.Int64))
        for number, entry in enumerate([{"state": State.DUE}, *entries])
    ]  # fmt: skip
    planned = plan.with_states(ours, pl.concat(history)[1:], include_live=False, earlier=99)
    return planned["state"].item()


@pytest.mark.parametrize(
    ("entries", "state"),
    [
        ([], State.DUE),
        ([State.ACCEPTED], State.STORED),
        ([State.DOUBT], State.DOUBT),
        ([State.SET_ASIDE], State.SET_ASIDE),
        ([State.REJECTED], State.REJECTED),
        ([State.LIVE], State.LIVE),
        ([State.STORED, State.DUE], State.DUE),
        ([State.STORED, State.DUE, State.ACCEPTED], State.STORED),
        ([State.REJECTED, State.STORED], State.STORED),
    ],
)
def test_a_spans_state_by_the_ledger(entries, state):
    assert state_of(*({"state": entry} for entry in entries)) == state


def test_only_an_unsent_span_is_held_back():
    assert state_of(span={"final": False}) == State.HELD
    assert state_of({"state": State.STORED}, span={"final": False}) == State.STORED


@pytest.mark.parametrize(
    ("covered", "state"), [(4, State.DUE), (5, State.STORED), (6, State.STORED)]
)
def test_a_root_goes_again_only_if_it_has_grown(covered, state):
    root = {"kind": "session", "turn_count": 5}
    assert state_of({"state": State.STORED, "covers": covered}, span=root) == state


def test_requests_grow_while_they_are_fast_and_never_again_to_a_size_that_failed():
    window = Window(SimpleNamespace(timeout=60, max_request_bytes=4 * REQUEST_BYTES))

    def sizes(count, seconds):
        for _ in range(count):
            window.accepted(size := window.request_bytes, size, seconds)
            yield window.request_bytes / REQUEST_BYTES

    assert [*sizes(2, seconds=20), *sizes(3, seconds=0.1)] == [1, 1, 2, 4, 4]
    window.failed(4 * REQUEST_BYTES, load=4 * REQUEST_BYTES)
    assert [*sizes(3, seconds=0.1)] == [2, 2, 2]


# Tools of the trade


def test_the_top_of_each_row_and_of_a_cycle():
    assert tops(pl.Series([None, 0, 1, 4, 3, 4], dtype=ROW)).to_list() == [0, 0, 0, 3, 4, 4]


def test_rows_are_numbered_among_their_like():
    rows = pl.DataFrame({"a": [1, 2, 1, None, 1, None]})
    assert earlier_alike(rows, "a").to_list() == [0, 0, 1, 0, 2, 1]


def test_a_compacted_frame_is_the_same_in_one_piece():
    piece = filled_out(pl.DataFrame({"a": [None, None], "b": [1, None]}), {"c": pl.String()})
    rows = pl.concat([piece, piece], rechunk=False)
    assert compacted(rows).equals(rows) and compacted(rows).n_chunks("all") == [1, 1, 1]
    assert compacted(rows.clear()).schema == rows.schema


def test_a_table_keeps_sparse_columns_in_their_rows():
    rng, table = random.Random(1), Table(dict.fromkeys("abc", pl.Int64()))
    rows = [{rng.choice("ab"): rng.choice([0, None, number])} for number in range(3000)]
    for row in rows:
        table.add_row(**row)
    assert table.frame().to_dicts() == [dict.fromkeys("abc") | row for row in rows]


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_secret_is_found_behind_any_depth_of_escapes(depth):
    text = r"C:\\new\nsk-abcdefghijklmnop\tpassword: \"hunter\"".replace("\\", "\\" * depth)
    expected = text.replace("sk-abcdefghijklmnop", "[REDACTED]").replace("hunter", "[REDACTED]")
    assert Gate()(text) == expected


@pytest.mark.parametrize(
    "task",
    [
        Task(to="otlp"),
        Task(paths=["/a b", "/c"], output="/out", where=["a=b=c", "a="], with_content=True),
        Task(to="otlp", since="30d", agent="pi", user="-x", destination="d", traces="prompt"),
    ],
)
def test_a_jobs_words_give_its_task_again(task):
    assert Task.parse(task.words()) == task._replace(paths=[*task.paths], where=[*task.where])


def test_runs_that_forget_at_once_lose_nothing(tmp_path):
    def forget(trace):
        Forgotten.saved_in(tmp_path).change(lambda before: before.with_sessions({trace}, []))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(forget, "abcdefgh"))
    assert Forgotten.load(tmp_path).sessions == set("abcdefgh")
