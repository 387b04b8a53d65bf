"""What a release has stored opens whole. `tests/released/write.py` had it write these homes."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.backend import total
from tests.support.machine import ROOT
from tests.support.markers import everything_in

RELEASED = ROOT / "tests/released"
each_format = pytest.mark.parametrize("plain", [f"format-{n}/plain" for n in (1, 2, 3)])


def restore(machine, name, destination=None, moved=False):
    """Returns the release's own totals. Unless `moved`, the files are where its store saw them."""
    shutil.copytree(RELEASED / name, machine.home, dirs_exist_ok=True)
    facts = json.loads((machine.home / "facts.json").read_text())
    if not moved:
        with closing(sqlite3.connect(machine.data / "store/usual/catalog.sqlite")) as db, db:
            for table in ("files", "copies"):
                update = f"UPDATE {table} SET path = replace(path, '/home/dev', ?)"
                db.execute(update, [str(machine.home)])
    for saved in machine.data.glob("nightly*.json"):
        text = saved.read_text().replace("/home/dev", str(machine.home))
        saved.write_text(text.replace(facts["backend"], machine.backend.url))
    for span in facts["received"].get(destination, []):
        usage = {"gen_ai.usage.total_tokens": span["tokens"]}
        machine.backend.store([span | {"attributes": usage, "resource": {"project_name": "test"}}])
    return facts["total"]


def delete_sessions(machine):
    for agent in (".pi", ".omp"):
        shutil.rmtree(machine.home / agent)


def only(fields, found):
    return {name: found[name] for name in fields}


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("deleted", [False, True])
@each_format
def test_the_store_gives_the_same_totals(machine, moved, deleted, plain):
    released = restore(machine, plain, moved=moved)
    if deleted:
        delete_sessions(machine)
    for _ in range(2):
        assert only(released, machine.total()) == pytest.approx(released)


@each_format
def test_a_store_that_lost_its_catalog_gives_the_same_totals(machine, plain):
    released = restore(machine, plain)
    delete_sessions(machine)
    (machine.data / "store/usual/catalog.sqlite").unlink()
    assert only(released, machine.total()) == pytest.approx(released)


@each_format
def test_stored_content_leaves_only_while_its_file_is_there(machine, backend, plain):
    released = restore(machine, plain)
    machine.upload("--with-content")
    assert any("input.value" in span["attributes"] for span in backend.spans)
    sent = b"".join(post["body"] for post in backend.posts)
    assert b"a deleted question" not in sent + everything_in(machine.data)
    assert backend.tokens == released["total_tokens"]


@pytest.mark.parametrize("source", [(), ("bundle.zip",)])
def test_the_names_in_an_old_store_or_bundle_pass_the_gate(machine, backend, source):
    released = restore(machine, "format-1/leaky")
    shutil.rmtree(machine.home / ".pi")
    machine.upload(*source)
    assert backend.tokens == released["total_tokens"]
    assert b"PRIVATE" not in b"".join(post["body"] for post in backend.posts)
    assert "nightly" in {span["attributes"]["session.id"] for span in backend.spans}
    assert "PRIVATE" not in machine.run("report", *source, "--by", "tool").stdout
    machine.run("forget", "--content", "--yes")
    assert b"PRIVATE-command" not in everything_in(machine.data / "store/usual")


@each_format
def test_the_saved_schedule_clears_up_the_doubts_and_sends_nothing_twice(machine, backend, plain):
    released = restore(machine.reading_back(), plain, "team")
    before = len(backend.spans)
    settings, machine.env = machine.data / "nightly-printed.json", {"PATH": machine.env["PATH"]}
    for _ in range(2):
        machine.upload("--settings", settings, "--destination", "team")
        assert backend.tokens == released["total_tokens"]
        assert len({span["id"] for span in backend.spans}) == len(backend.spans) > before


@each_format
@pytest.mark.slow
def test_the_bundle_gives_the_spans_of_its_sessions(machine, backend, plain):
    restore(machine, plain)
    bundle = machine.home / "bundle.zip"
    manifest = machine.json("inspect", bundle)["manifest"]
    assert machine.upload(bundle, "--with-content")["sent"] == manifest["spans"] == 71
    assert manifest["content"] and backend.tokens == machine.total(bundle)["total_tokens"]
    machine.upload()
    assert backend.tokens == machine.total()["total_tokens"]
    assert len({span["id"] for span in backend.spans}) == len(backend.spans)


@pytest.fixture
def corrected(new_machine):
    """What today's rules make of the files that format 1 miscounted."""
    fresh = new_machine()
    restore(fresh, "format-1/miscounted")
    shutil.rmtree(fresh.data / "store")
    return fresh.total()


@pytest.mark.parametrize("moved", [False, True])
def test_the_next_command_corrects_a_store(machine, corrected, moved):
    released = restore(machine, "format-1/miscounted", moved=moved)
    assert machine.total() == corrected
    # Out: a summary, an import, a cache. In: quotes, orchestration, a compaction, a total, a twin.
    change = -2525 - 212_840 - 800 + 2525 + 5300 + 90_900 + 500 + 60
    assert corrected["total_tokens"] == released["total_tokens"] + change
    delete_sessions(machine)
    assert machine.total() == corrected


@pytest.mark.parametrize(
    "gone", ["*/*/*/run-0/session.jsonl", "*000000000001.jsonl", "*0002.jsonl"]
)
def test_a_deleted_file_is_kept_beside_the_corrected_ones(machine, corrected, gone):
    restore(machine, "format-1/miscounted")
    next(machine.sessions.glob(gone)).unlink()
    found = machine.total()
    assert found["model_calls"] == corrected["model_calls"]
    # The cached tokens are corrected only if the session that owns their call is read again.
    assert found["total_tokens"] - corrected["total_tokens"] == (800 if "01.jsonl" in gone else 0)


def test_a_store_whose_files_are_all_gone_keeps_its_calls(machine):
    released = restore(machine, "format-1/miscounted")
    delete_sessions(machine)
    assert machine.total()["total_tokens"] == released["total_tokens"] + 60  # the twin


@pytest.mark.parametrize("source", [(), ("bundle.zip", ".pi", ".omp")])
def test_an_old_ledger_sends_only_the_calls_that_it_never_had(machine, backend, source):
    restore(machine, "format-1/miscounted", "all")
    before = len(backend.spans)
    machine.reading_back().upload(*source, "--destination", "all")
    new = [span for span in backend.spans[before:] if span["parent"]]
    tokens = sorted(span["attributes"].get("gen_ai.usage.total_tokens") for span in new)
    assert tokens == [60, 1212, 1313, 90_900]


def test_an_old_ledger_knows_a_summary_and_a_corrected_call_in_any_trace(
    machine, backend, corrected
):
    restore(machine, "format-1/miscounted", "some")
    machine.reading_back().upload("--destination", "some")
    assert backend.tokens == corrected["total_tokens"] + 800  # which cannot be taken back


@pytest.mark.slow
def test_a_new_export_corrects_an_old_bundle_beside_it(machine, corrected):
    released = restore(machine, "format-1/miscounted")
    assert only(released, machine.total("bundle.zip")) == pytest.approx(released)
    machine.run("export", "--settle", "0", "-o", "new.zip")
    assert machine.total("bundle.zip", "new.zip") == corrected


@pytest.mark.slow
def test_an_old_bundle_that_comes_late_brings_no_wrong_call_back(machine, backend, corrected):
    restore(machine, "format-1/miscounted")
    machine.upload()
    machine.upload("bundle.zip")
    assert backend.tokens == corrected["total_tokens"]


@pytest.mark.slow
def test_spans_that_were_taken_for_another_projects_are_sent(machine, backend):
    released = restore(machine, "format-1/second_project", moved=True)
    machine.reading_back().upload("--destination", "trial", FI_PROJECT_NAME="trial")
    for sent in (14, 0):
        assert machine.upload("--destination", "prod", FI_PROJECT_NAME="prod")["sent"] == sent
    tokens = total(backend.spans_of("prod"), "gen_ai.usage.total_tokens")
    assert tokens == released["total_tokens"]


# Format 3's release had read back the one of its two doubts that was stored.
@pytest.mark.parametrize(("number", "in_doubt", "doubled"), [(1, 14, 6), (2, 14, 6), (3, 7, 0)])
def test_an_old_ledger_that_cannot_be_read_back_sends_only_its_doubts(
    machine, backend, number, in_doubt, doubled
):
    restore(machine, f"format-{number}/plain", "team")
    assert (
        "credentials"
        in machine.run("upload", "--destination", "team", code=1, FI_API_KEY="x").stderr
    )
    assert machine.upload("--destination", "team")["in_doubt"] == in_doubt
    assert len(backend.repeated()) == doubled


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_an_old_ledger_is_known_by_its_name(machine, backend, host):
    restore(machine, "format-1/second_project", moved=True)
    name = f"http 127.0.0.1 {backend.server_port} test"
    file = f"{name.replace(' ', '-')}-{hashlib.sha256(name.encode()).hexdigest()[:12]}.sqlite"
    next(machine.data.glob("ledgers/*")).rename(machine.data / "ledgers" / file)
    endpoint = f"http://{host}:{backend.server_port}/v1/traces"
    machine.upload(code=int(host == "localhost"), FI_OTLP_ENDPOINT=endpoint)
    assert not backend.posts
