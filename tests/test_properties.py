"""What must hold however the files are named, copied, ordered or grown."""

import random
import shutil

import pytest

from replay import api
from replay.job import Job
from replay.keys import COUNTS, KEYS
from replay.model.tokens import TOKENS
from replay.runtime.workers import Workers
from replay.store import batches, refresh, upkeep
from tests.support.backend import by_id, total
from tests.support.machine import SCENARIOS
from tests.support.sessions import DAY, START, Session

FILES = sorted(SCENARIOS.glob("*/*/sessions/**/*.jsonl"))
TOP_LEVEL = sorted(SCENARIOS.glob("*/*/sessions/*/*.jsonl"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_order_batch_size_and_copies_change_nothing(new_machine, tmp_path, monkeypatch, seed):
    rng, plain, shuffled = random.Random(seed), new_machine(), new_machine()
    files = rng.sample(FILES, 30)
    plain.send(*files)
    for file in [*files, *rng.choices(files, k=15)]:
        copy = tmp_path / "copies" / f"{rng.random()}" / file.relative_to(SCENARIOS)
        copy.parent.mkdir(parents=True)
        shutil.copy(file, copy)
    monkeypatch.setattr(batches, "BATCH_EVENTS", rng.choice([1, 40, 100]))
    monkeypatch.setattr(refresh, "CHUNK_BYTES", 400_000)
    shuffled.send(tmp_path / "copies")
    assert by_id(shuffled.backend.spans) == by_id(plain.backend.spans)
    assert len(shuffled.backend.spans) == len(plain.backend.spans)


@pytest.mark.parametrize("seed", range(4))
def test_forks_and_bundles_give_the_same_spans_in_slices(new_machine, tmp_path, monkeypatch, seed):
    rng, whole, sliced = random.Random(seed), new_machine(), new_machine()
    family, sessions = [Session(1, agent=rng.choice(["pi", "omp"])).prompt(1)], tmp_path / "in"
    for number in range(2, 30):
        parent = rng.choice(family[-2:])  # long chains, with some siblings
        parent.now = max(session.now for session in family)
        family.append(parent.fork(number).prompt(number))
    for number, session in enumerate([*family, *rng.sample(family, 5)]):
        session.write(sessions / str(number))
        if number % 10 == 9:
            bundle = tmp_path / f"{number}.zip"
            api.export(sessions, output=bundle, settle=0, user=f"u{number}", config=whole.config)
    everything = [sessions, *tmp_path.glob("*.zip")]
    expected = [api.spans(*paths, config=whole.config) for paths in (everything[:1], everything)]
    assert expected[0]["output_tokens"].sum() == 2 * sum(range(30))
    assert expected[0].filter(kind="session")["chat_count"].to_list() == [2] * 29
    monkeypatch.setattr(batches, "BATCH_EVENTS", 100)
    monkeypatch.setattr(refresh, "CHUNK_BYTES", 1)
    monkeypatch.setattr(Workers, "parse", lambda _, work, tasks: map(work, tasks))
    monkeypatch.setattr(upkeep, "compact", lambda *_: None)
    for paths, spans in zip((everything[:1], everything), expected, strict=True):
        assert api.spans(*paths, config=sliced.config).equals(spans)


@pytest.mark.parametrize("chunk", [1, 10**9], ids=["each file alone", "all together"])
def test_sums_made_while_reading_count_only_for_whole_families(machine, monkeypatch, chunk):
    (parent := Session(1).prompt(1)).write(machine.sessions)
    parent.fork(2).prompt(10).write(machine.sessions)
    Session(3, START + DAY).prompt(100).write(machine.sessions)
    rebuilt, over_spans = [], Job.over_spans

    def watched(job, work, families, **more):
        rebuilt.extend(families)
        return over_spans(job, work, families, **more)

    monkeypatch.setattr(Job, "over_spans", watched)
    monkeypatch.setattr(refresh, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(Workers, "parse", lambda _, work, tasks: map(work, tasks))
    assert sorted(api.sessions(config=machine.config)["total_tokens"]) == [2, 20, 200]
    assert len(rebuilt) == (chunk == 1)
    parent.prompt(1000).write(machine.sessions)
    assert sorted(api.sessions(config=machine.config)["total_tokens"]) == [20, 200, 2002]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_growing_session_is_counted_once(new_machine, seed):
    rng, growing, whole = random.Random(seed), new_machine(), new_machine()
    data = rng.choice(TOP_LEVEL).read_bytes()
    growing.sessions.mkdir(parents=True)
    for size in [*sorted(rng.sample(range(500, len(data)), 4)), len(data)]:
        (growing.sessions / "session.jsonl").write_bytes(data[:size])
        growing.send()
    whole.send(growing.sessions)
    assert growing.backend.tokens == whole.backend.tokens > 0
    assert not growing.backend.repeated()
    starts = {(span["id"], span["start"]) for span in growing.backend.spans if not span["parent"]}
    assert len(starts) == len(dict(starts))


@pytest.mark.parametrize("seed", range(12))
def test_a_family_of_forks_is_counted_once_in_any_order(machine, backend, tmp_path, seed):
    rng = random.Random(seed)
    family = [Session(1, START, agent=rng.choice(["pi", "omp"])).prompt(1)]
    for number in range(2, 7):
        parent = rng.choice(family)
        parent.now = max(session.now for session in family)
        family.append(parent.fork(number).prompt(10 ** (number - 1)))
    kept = rng.sample(family, 4)
    for session in kept:
        if rng.random() < 0.3:  # as /export leaves it
            header = next(entry for entry in session.entries if entry["type"] == "session")
            header.pop("parentSession", None)
            header["timestamp"] = "2026-12-01T00:00:00.000Z"
    replies = [e["message"] for s in kept for e in s.entries if "usage" in e.get("message", {})]
    billed = sum({reply["timestamp"]: reply["usage"]["output"] for reply in replies}.values())
    for session in kept:
        machine.send(session.write(tmp_path / "forks"))
    machine.send(tmp_path / "forks")
    assert backend.tokens == billed
    assert not backend.repeated()
    report = api.rollup(tmp_path / "forks", by="agent", config=machine.config).row(0, named=True)
    assert (report["total_tokens"], report["tool_calls"]) == (billed, report["prompts"])


@pytest.mark.slow
def test_rows_add_up_to_what_upload_sends(machine, backend):
    rng, paths = random.Random(1), sorted(SCENARIOS.glob("*/*/sessions"))
    machine.send(*paths)
    whole = machine.total(*paths)
    assert whole["total_tokens"] == backend.tokens
    assert whole["cost"] == pytest.approx(total(backend.spans, "gen_ai.cost.total"))
    additive = [*COUNTS, *TOKENS, "total_tokens", "cost", "unpriced_tokens"]
    for _ in range(40):
        by, zone = rng.sample(KEYS, rng.randint(1, 4)), rng.choice(["UTC", "Asia/Kathmandu"])
        rows = api.rollup(*paths, by=by, tz=zone, config=machine.config)
        assert rows.select(by).is_unique().all()
        assert {f: rows[f].sum() for f in additive} == pytest.approx(
            {f: whole[f] for f in additive}
        )
