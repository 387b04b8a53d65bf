"""`--traces prompt`: where each span stands, and that no change of shape or order doubles one."""

import random
import shutil

import pytest

from replay import api
from tests.support.backend import by_id, from_json, spans_in
from tests.support.machine import CASES, ROOT, SAMPLES, SCENARIOS, scenario
from tests.support.sessions import HOUR, Session, write_long
from tests.test_subagents import Delegation, assert_billed

BY_PROMPT = ("--traces", "prompt")
EVERYTHING = [*SCENARIOS.glob("*/*/sessions"), *CASES.glob("*/sessions")]


def exported(machine, *paths, traces="prompt"):
    file = machine.home / "traces.jsonl"
    done = api.export(
        *paths, output=file, otlp_json=True, traces=traces, settle=0, config=machine.config
    )
    spans = [span for line in file.read_text().splitlines() for span in spans_in(from_json(line))]
    assert done.spans == len(spans)
    return spans


def way_up(spans, span):
    known, way = by_id(spans), [span]
    while way[-1]["parent"]:
        way.append(known[way[-1]["parent"]])
    return way


def assert_whole_traces(spans):
    """Each has one root, which every span leads to, and one session."""
    roots = {span["trace"]: span for span in spans if not span["parent"]}
    assert len(roots) == sum(not span["parent"] for span in spans)
    for span in spans:
        way = way_up(spans, span)
        assert {above["trace"] for above in way} == {span["trace"]}
        assert {above["attributes"]["session.id"] for above in way} == {
            span["attributes"]["session.id"]
        }


def delegated(folder):
    """Two prompts, the second with a subagent: 207 tokens. Returns it, and the two files."""
    run = Delegation(folder)
    run.parent.reply(5).user()
    child, told = run.ask().child(100)
    run.answer(child, results=[told])
    return run, run.write()


@pytest.mark.slow
def test_every_span_but_the_sessions_own_goes_with_its_id(machine):
    whole, split = (exported(machine, *EVERYTHING, traces=shape) for shape in ("session", "prompt"))
    kept = [span for span in whole if not span["name"].endswith(".session")]
    assert sorted(span["id"] for span in split) == sorted(span["id"] for span in kept)
    for span in split:
        is_prompt = span["name"].endswith(".prompt")
        assert (span["attributes"]["openinference.span.kind"] == "AGENT") == is_prompt
        assert span["parent"] or is_prompt or "replay.call.purpose" in span["attributes"]
    assert_whole_traces(split)


def test_trace_ids_never_change(machine):
    Session().prompt().write(machine.sessions)
    assert {span["trace"] for span in exported(machine)} == {"88c5b2867202e3877ac1b8d7010bb6cd"}


def test_a_subagent_stands_under_its_call_in_the_top_session(machine):
    spans = exported(machine, scenario("omp/subagents"))
    root = next(span for span in spans if not span["parent"])
    subagents = [span for span in spans if span["attributes"].get("omp.agent.kind") == "sub"]
    assert {span["attributes"]["omp.agent.id"] for span in subagents} == {
        "CartCheck",
        "ReadmeCheck",
    }
    for span in subagents:
        own, top = span["attributes"], root["attributes"]["session.id"]
        assert way_up(spans, span)[1]["name"] == "execute_tool task"
        assert own["session.id"] == own["gen_ai.conversation.id"] == top
        assert own["replay.subagent.session.id"] != top


def test_a_side_call_stands_under_the_prompt_that_it_follows(machine):
    def compacted(session, tokens):
        return session.wait(50).entry("compaction", usage={"output": tokens})

    session = compacted(compacted(Session(), 1).prompt(), 2).prompt()
    compacted(session, 3).write(machine.sessions)
    compacted(Session(2), 4).write(machine.sessions)
    spans = exported(machine)
    hosts = {
        span["attributes"]["gen_ai.usage.total_tokens"]: way_up(spans, span)[-1]["attributes"].get(
            "pi.prompt.index"
        )
        for span in spans
        if "replay.call.purpose" in span["attributes"]
    }
    assert hosts == {1: 1, 2: 1, 3: 2, 4: None}


def test_a_failed_prompt_marks_no_other(machine):
    Session().prompt().user().failure().prompt().write(machine.sessions)
    assert [span["status"] for span in exported(machine) if not span["parent"]] == [1, 2, 1]


@pytest.mark.parametrize("bundle", ["format-1", "format-2", None])
def test_a_bundle_gives_the_traces_that_its_sessions_do(new_machine, bundle):
    machine, other = new_machine(), new_machine()
    sources = [SAMPLES]
    if bundle:
        shutil.copytree(
            ROOT / "tests/released" / bundle / "plain", released := machine.home / "old"
        )
        file = min(released.glob("*.zip"))
    else:
        machine.run("export", *sources, "--settle", "0", "-o", file := machine.home / "all.zip")
        other.upload(*sources, *BY_PROMPT)
    machine.upload(file, *BY_PROMPT)
    assert_whole_traces(machine.backend.spans)
    assert machine.backend.tokens == machine.total(file)["total_tokens"]
    assert bundle or by_id(machine.backend.spans) == by_id(other.backend.spans)


@pytest.mark.parametrize("first", ["session", "prompt"])
@pytest.mark.parametrize("ledger", ["kept", "lost"])
@pytest.mark.slow
def test_a_session_keeps_its_shape(new_machine, first, ledger):
    machine, other = new_machine().reading_back(), {"session": "prompt", "prompt": "session"}[first]
    run, _ = delegated(machine.sessions)
    machine.upload("--traces", first)
    if ledger == "lost":
        shutil.rmtree(machine.data / "ledgers")
    run.parent.user()
    child, told = run.ask().child(10)
    run.answer(child, results=[told])
    run.write()
    Session(9).prompt(1).prompt(1).write(machine.sessions)
    machine.upload("--traces", other)
    assert machine.json("verify", "--settle", "0")["missing"] == 0
    spans = machine.backend.spans
    assert_billed(machine.backend, 207 + 22 + 4)
    newer = {span["trace"] for span in spans if span["attributes"]["session.id"] == Session(9).id}
    assert len(newer) == {"prompt": 2, "session": 1}[other]
    names = {span["name"] for span in spans if not span["parent"] and span["trace"] not in newer}
    assert names == {f"pi.{first}"}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("laptops", [1, 2])
def test_a_subagent_is_sent_once_before_or_after_its_parent(new_machine, tmp_path, order, laptops):
    _, (_, child) = delegated(folder := tmp_path / "sessions")
    machine = new_machine().reading_back()
    machine.upload([child, folder][order[0]], *BY_PROMPT)
    second = machine if laptops == 1 else new_machine(machine.backend).reading_back()
    second.upload([child, folder][order[1]], *BY_PROMPT)
    assert_billed(machine.backend, 207)
    assert_whole_traces(machine.backend.spans)
    assert {span["attributes"]["session.id"] for span in machine.backend.spans} == {Session(1).id}


def test_a_subagent_waits_for_its_prompt_and_may_outlive_it(machine, monkeypatch):
    run = Delegation(machine.sessions)
    child, told = run.ask().child(100)
    run.parent.write(machine.sessions)
    child.write((file := run.files[0][1]).parent, file.name)
    monkeypatch.setattr("time.time", lambda: (child.now + HOUR) / 1000)
    early = machine.send(traces="prompt", settle=15)
    assert (early.sent, early.held_back) == (0, 10)
    run.answer(child, results=[told])
    run.write()
    machine.send(traces="prompt", settle=15)
    child.wait(1000).prompt(7).write(file.parent, file.name)
    assert machine.send(traces="prompt", settle=15).sent == 6
    assert_billed(machine.backend, 216)
    assert_whole_traces(machine.backend.spans)
    assert len({span["trace"] for span in machine.backend.spans}) == 1


def test_a_laptop_that_draws_the_prompts_otherwise_doubles_nothing(new_machine):
    machine = new_machine().reading_back()
    Session().prompt().prompt().write(machine.sessions)
    machine.upload(*BY_PROMPT)
    joined = Session().prompt()
    joined.wait(1000).reply(100, ["read"]).result().reply(100)
    joined.write((other := new_machine(machine.backend).reading_back()).sessions)
    assert other.upload(*BY_PROMPT)["sent"] == 0


def test_a_new_project_is_made_by_a_prompt(new_machine):
    machine = new_machine().reading_back()
    machine.backend.projects.clear()
    delegated(machine.sessions)
    machine.upload(*BY_PROMPT)
    assert [span["name"] for span in machine.backend.posts[0]["spans"]] == ["pi.prompt"]
    assert all(
        len({span["trace"] for span in post["spans"]}) == 1 for post in machine.backend.posts
    )
    assert_billed(machine.backend, 207)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_any_order_of_parts_shapes_and_laptops_counts_once(
    new_machine, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr("replay.deliver.backends.futureagi.FutureAgi.pace", None)
    chance, (_, (_, child)) = random.Random(seed), delegated(folder := tmp_path / "sessions")
    first = new_machine().reading_back()
    laptops = [first, new_machine(first.backend).reading_back()]
    for path in [*chance.choices([child, folder], k=3), folder]:
        chance.choice(laptops).send(path, traces=chance.choice(["session", "prompt"]))
    assert_billed(first.backend, 207)


def test_a_trace_too_large_to_open_is_told_with_the_flag(machine):
    write_long(machine.sessions, 167)
    Session(2).prompt().write(machine.sessions)
    assert machine.upload("--dry-run", *BY_PROMPT)["large_traces"] == 0
    for flags in (["--dry-run"], []):
        said = machine.run("upload", *flags).stdout
        assert "Large traces   1 (over 1,000 spans" in said and "--traces prompt" in said
    assert machine.upload()["large_traces"] == 0


@pytest.mark.slow
def test_a_fork_that_went_alone_is_found_under_the_parent_it_named(new_machine, tmp_path):
    first = Session(1).prompt()
    second = first.fork(2).prompt(3)
    files = [
        session.write(tmp_path / "all") for session in (first, second, second.fork(3).prompt(6))
    ]
    machine = new_machine().reading_back()
    machine.upload(files[-1], *BY_PROMPT)
    new_machine(machine.backend).reading_back().upload(*files, *BY_PROMPT)
    assert machine.backend.tokens == 218
