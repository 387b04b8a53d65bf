"""Subagents under Pi: their parents' summaries repeat them, and each token counts once."""

import itertools
import random

import pytest

from replay import api
from tests.support.backend import by_id, total
from tests.support.machine import CASES
from tests.support.sessions import DAY, HOUR, MINUTE, START, Session


def usage_of(*replies):
    tokens = sum(reply["usage"]["output"] for reply in replies)
    return {"output": tokens, "totalTokens": tokens, "cost": {"total": tokens / 1000}}


class Delegation:
    """A parent that spends 1 token a reply, and children that spend more, on the model `small`."""

    def __init__(self, folder):
        self.folder, self.parent, self.files = folder, Session(1).user(), []
        self.path = folder / self.parent.name

    def child(self, tokens, saved=True, beside=False, model="small", **header):
        """Returns it, and what a result would say of it."""
        number = 2 + len(self.files)
        header = {"parentSession": str(self.path)} | header
        child = Session(number, self.parent.wait(10).now, **header)
        child.user().reply(tokens, ["read"], model=model).result().reply(tokens, model=model)
        self.parent.now = child.now
        path = self.path.with_suffix("") / f"run{number}/run-0/session.jsonl"
        path = self.folder / child.name if beside else path
        self.files.append((child, path) if saved else None)
        told = {"agent": "peek", "model": f"acme/{model}:high", "sessionFile": str(path)}
        return child, told | {"usage": usage_of(*child.replies) | {"cost": tokens / 500}}

    def ask(self, tool="subagent"):
        self.parent.reply(1, [tool])
        return self

    def answer(self, *children, **details):
        replies = [reply for child in children for reply in child.replies]
        self.parent.result(details=details, **{"usage": usage_of(*replies)} if children else {})

    def write(self):
        self.parent.reply(1).write(self.folder)
        return [
            self.path,
            *(child.write(p.parent, p.name) for child, p in filter(None, self.files)),
        ]


def by_model(machine, *paths):
    rows = api.rollup(*paths, by="model", config=machine.config)
    assert rows["cost"].to_list() == pytest.approx((rows["total_tokens"] / 1000).to_list())
    return dict(rows.select("model", "total_tokens").rows())


def assert_billed(backend, tokens):
    assert backend.tokens == tokens
    assert total(backend.spans, "gen_ai.cost.total") == pytest.approx(tokens / 1000)
    assert not backend.repeated()


def spawners(backend):
    spans = by_id(backend.spans)
    return [spans[call]["name"].split()[1] for span in spans.values() for _, call in span["links"]]


@pytest.fixture
def run(machine):
    return Delegation(machine.sessions)


@pytest.mark.parametrize("saved", list(itertools.product([False, True], repeat=2)), ids=str)
def test_each_child_counts_once_under_its_own_model(machine, backend, run, saved):
    run.ask()
    (a, told_a), (b, told_b) = run.child(10, saved[0]), run.child(100, saved[1], model="tiny")
    run.answer(a, b, results=[told_a, told_b])
    run.write()
    assert by_model(machine) == {"large": 2, "small": 20, "tiny": 200}
    machine.send()
    assert_billed(backend, 222)
    assert spawners(backend) == ["subagent"] * sum(saved)


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.slow
def test_named_children_and_their_parent_go_in_any_order(machine, backend, run, order, beside):
    run.ask()
    (a, told_a), (b, told_b) = run.child(10, beside=beside), run.child(100, beside=beside)
    run.answer(a, b, completions=[{"agent": "workflow", "results": [told_a, told_b]}])
    files, bundles = run.write(), machine.home / "bundles"
    bundles.mkdir()
    for number in order:
        machine.send(files[number])
        api.export(files[number], output=bundles / f"{number}.zip", settle=0, config=machine.config)
    for paths in ([], [bundles], [bundles / "0.zip", *files[1:]], [files[0], bundles]):
        machine.send(*paths)
        assert_billed(backend, 222)
        assert by_model(machine, *paths) == {"large": 2, "small": 220}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_children_that_grow_and_go_in_any_order_are_billed_once(machine, backend, tmp_path, seed):
    rng, run, billed = random.Random(seed), Delegation(tmp_path / "all"), 1
    for _ in range(rng.randint(1, 3)):
        run.ask()
        sizes = [rng.randint(2, 999) for _ in range(rng.randint(1, 2))]
        children, told = zip(*(run.child(size, rng.random() < 0.8) for size in sizes), strict=True)
        run.answer(*children, results=told)
        billed += 1 + 2 * sum(sizes)
    files = run.write()
    whole = {file: file.read_bytes() for file in files}
    for file in files[1:]:
        file.write_bytes(b"".join(whole[file].splitlines(True)[: rng.randint(2, 5)]))
    for _ in range(4):
        machine.send(*rng.sample(files, rng.randint(1, len(files))))
        file = rng.choice(files)
        file.write_bytes(whole[file])
    for file in files:
        file.write_bytes(whole[file])
    machine.send(run.folder)
    assert_billed(backend, billed)


def test_a_child_that_is_cut_short_leaves_the_rest_to_its_summary(machine, run):
    child, told = run.ask().child(10)
    run.answer(child, results=[told])
    del child.entries[-1]
    run.write()
    assert by_model(machine) == {"large": 2, "small": 20}


def test_a_resumed_child_is_summed_up_run_by_run(machine, backend, run):
    child, told = run.ask().child(10)
    run.answer(child, results=[told])
    child.now = run.ask().parent.now
    again = usage_of(child.user().reply(300, model="small").replies[-1])
    run.parent.now = child.now
    run.parent.result(details={"results": [told | {"usage": again}]}, usage=again)
    child.wait(HOUR).user().reply(4000, model="small")  # by hand, and in no summary
    machine.send(run.write()[0])
    machine.send()
    assert_billed(backend, 4323)
    assert by_model(machine) == {"large": 3, "small": 4320}


@pytest.mark.parametrize("saved", [False, True])
def test_a_run_that_is_waited_for_twice_counts_once(machine, backend, run, saved):
    child, told = run.ask().child(10, saved)
    for _ in range(2):
        run.answer(child, completions=[{"runId": "run2", "results": [told]}])
        for file in run.ask("bg_wait").write():
            machine.send(file)
    assert_billed(backend, 25)
    assert by_model(machine) == {"large": 5, "small": 20}


SHAPES = {
    "no usage of their own": lambda files: {"results": [{"sessionFile": f} for f in files]},
    "a list of files": lambda files: {"session_files": files},
    "usage that falls short": lambda files: {
        "tasks": {f: {"childSessionPath": f, "usage": {"output": 1}} for f in files}
    },
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("step", [1, -1])
def test_files_may_be_named_in_any_shape(machine, backend, run, shape, step):
    run.ask()
    children, told = zip(
        *(run.child(n, beside=True, parentSession=None) for n in (10, 100)), strict=True
    )
    run.answer(*children, **shape([child["sessionFile"] for child in told]))
    for file in run.write()[::step]:
        machine.send(file)
    assert_billed(backend, 222)
    assert by_model(machine) == {"large": 2, "small": 220}


def test_a_session_that_a_tool_only_looked_at_is_no_child(machine, run):
    old = Session(9, START - DAY).prompt(50)
    path = old.write(run.folder)
    details = {"sessionFile": str(path), "matches": old.replies}
    run.ask("session_search").parent.result(usage=usage_of(old.replies[0]), details=details)
    run.write()
    rows = api.rollup(by="purpose", config=machine.config).select("purpose", "total_tokens")
    assert dict(rows.rows()) == {"main": 102, "tool": 50}


@pytest.mark.parametrize("saved", [False, True])
def test_replies_that_another_result_quotes_account_for_a_summary(machine, run, saved):
    child, told = run.ask().child(10, saved)
    run.answer(child, results=[told])
    run.ask("status").answer(messages=child.replies)
    run.write()
    assert by_model(machine) == {"large": 3, "small": 20}


def test_a_child_that_was_never_waited_for_does_not_hide_a_missing_one(machine, run):
    run.ask().child(100)
    run.answer(runId="run2")
    missing, told = run.ask().child(10, saved=False)
    run.answer(missing, results=[told])
    run.write()
    assert by_model(machine) == {"large": 3, "small": 220}


def test_a_child_that_was_moved_still_accounts_for_its_summary(machine, run):
    child, told = run.ask().child(10, beside=True)
    run.answer(child, results=[told | {"sessionFile": "/elsewhere/run/run-0/session.jsonl"}])
    run.write()
    assert by_model(machine) == {"large": 2, "small": 20}


@pytest.mark.parametrize("second_is_saved", [False, True])
def test_pooled_usage_counts_for_what_all_children_leave(machine, backend, run, second_is_saved):
    first, _ = run.ask("Agent").child(10, beside=True)
    first.entry("session_info", name="explore#0123abcd")
    run.answer(agentId="0123abcd-ffff")
    second, _ = run.ask("Agent").child(100, second_is_saved, beside=True)
    run.answer(second, agentId="4567abcd-ffff")
    run.ask("get_subagent_result").parent.result(
        toolName="get_subagent_result", usage=usage_of(*first.replies)
    )
    machine.send(run.write()[0])
    machine.send()
    assert_billed(backend, 224)
    assert sum(by_model(machine).values()) == 224


def test_forks_later_sessions_and_a_tools_own_usage_are_no_children(machine, run):
    run.parent.reply(1)
    run.parent.fork(50).user().reply(5000).write(run.folder)
    missing, _ = run.ask().child(10, saved=False)
    run.answer(missing, results=[{"agent": "peek"}])
    run.ask("search").parent.result(usage=usage_of(*missing.replies), details={"hits": 3})
    run.child(300, beside=True)
    run.write()
    rows = api.rollup(by="purpose", config=machine.config).select("purpose", "total_tokens")
    assert dict(rows.rows()) == {"main": 5604, "tool": 40}


def test_a_summary_in_a_fork_is_the_parents(machine, run):
    child, told = run.ask().child(10)
    run.answer(child, results=[told])
    parent, _ = run.write()
    run.parent.fork(50).user().reply(1).write(run.folder)
    parent.unlink()
    assert by_model(machine) == {"large": 3, "small": 20}


def test_a_subagents_own_subagent_counts_once(machine, backend, run):
    child, told = run.ask().child(10)
    inner = Delegation(run.folder)
    inner.parent, inner.path, inner.files = child, run.files[0][1], [None] * 9
    grandchild, told_inner = inner.ask().child(100)
    inner.answer(grandchild, results=[told_inner])
    run.parent.now = child.now
    run.answer(child, results=[told | {"usage": usage_of(*child.replies)}])
    run.files.append(inner.files[-1])
    run.write()
    machine.send()
    assert_billed(backend, 223)
    assert spawners(backend) == ["subagent"] * 2


@pytest.mark.parametrize("summed_up", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_whole_replies_count_once_however_often_they_are_quoted(
    machine, backend, run, saved, summed_up
):
    child, _ = run.ask().child(10, saved, beside=True, parentSession=None)
    results = [{"agent": "peek", "messages": child.replies, "usage": usage_of(*child.replies)}]
    run.answer(*[child] * summed_up, results=results)
    run.ask("status").answer(history={"first": results})
    for file in run.write():
        machine.send(file)
    machine.send()
    assert_billed(backend, 23)
    rows = api.rollup(by="purpose", config=machine.config).select("purpose", "total_tokens")
    assert dict(rows.rows()) == {"main": 3, "subagent": 20}
    if saved:
        spans = api.spans(config=machine.config)
        assert spans.filter(span_id=spans["linked_span_id"].max())["tool"].item() == "subagent"


def test_sums_in_details_are_never_added(machine, run):
    child, told = run.ask().child(10, saved=False)
    run.answer(results=[told], usage=usage_of(*child.replies))
    run.write()
    assert by_model(machine) == {"large": 2}


@pytest.mark.parametrize(
    ("wait", "model", "tokens"), [(0, "small", 22), (HOUR, "small", 42), (MINUTE, "tiny", 42)]
)
@pytest.mark.parametrize("call_by_call", [False, True])
def test_a_usage_entry_repeats_a_session_just_like_it(
    machine, run, wait, model, tokens, call_by_call
):
    child, _ = run.ask("ask").child(10, beside=True, parentSession=None)
    run.parent.wait(wait)
    for replies in [[reply] for reply in child.replies] if call_by_call else [child.replies]:
        usage = usage_of(*replies)
        run.parent.wait(1).entry(
            "usage", kind="subagent", provider="acme", model=model, usage=usage
        )
    run.answer()
    run.write()
    assert sum(by_model(machine).values()) == tokens


@pytest.mark.slow
def test_a_repair_sends_a_child_whose_summary_was_lost(machine, backend, run):
    child, told = run.ask().child(10)
    run.answer(child, results=[told])
    for paths in (run.write()[:1], [run.folder], [run.folder]):
        machine.reading_back().upload(*paths)
    backend.lose(lambda span: True)
    machine.json("verify", run.folder, "--repair")
    assert_billed(backend, 22)


def test_a_lost_ledger_finds_the_summary_that_stands_for_a_child(new_machine, backend, run):
    child, told = run.ask().child(10)
    run.answer(child, results=[told])
    for paths in (run.write()[:1], [run.folder]):
        new_machine(backend).reading_back().upload(*paths)
    assert_billed(backend, 22)


@pytest.mark.parametrize(
    ("case", "tool"),
    [
        ("pi-subagents-foreground", "subagent"),
        ("pi-subagents-background", "subagent"),
        ("subagent-beside-its-parent", "Agent"),
        ("official-subagent-example-recorded", "subagent"),
        ("append-usage-of-a-saved-child", "ask"),
    ],
)
def test_a_real_child_is_a_subagent_of_the_call_that_started_it(machine, backend, case, tool):
    machine.send(CASES / case / "sessions")
    assert spawners(backend) == [tool]
    purposes = api.rollup(CASES / case / "sessions", by="purpose", config=machine.config)
    assert set(purposes["purpose"]) == {"main", "subagent"}


def test_a_subagents_advisor_is_its_child(machine):
    roots = api.spans(CASES / "omp-advisor-of-subagent", config=machine.config).filter(
        kind="session"
    )
    names = dict(roots.select("session_id", "agent_id").rows())
    links = roots.drop_nulls("agent_id").select("agent_id", "parent_session_id").rows()
    found = {(child, names[parent]) for child, parent in links}
    assert found == {("One", None), ("__advisor", None), ("__advisor", "One")}
