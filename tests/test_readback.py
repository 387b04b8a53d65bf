"""The backend as the authority: new machines, gaps, failing reads and live tracing."""

import json
import os
import time

import pytest

from tests.support import backend as faults
from tests.support.backend import status
from tests.support.sessions import DAY, HOUR, START, Session, iso, write_long, write_many
from tests.support.views import SPANS


@pytest.fixture(params=["august", "newer"])
def version(request, backend):
    backend.views.version = request.param


@pytest.fixture
def tokens(machine):
    return write_many(machine.reading_back().sessions, 3)


@pytest.mark.slow
def test_a_new_machine_adopts_what_is_there(machine, new_machine, backend, version, tokens):
    machine.upload()
    laptop = new_machine(backend).reading_back()
    Session(1, START - HOUR).prompt(1).prompt(50).write(machine.sessions)
    account = laptop.upload(machine.sessions)
    assert (account["sent"], account["already_there"]) == (7, 20)
    assert machine.upload()["sent"] == 1  # the root
    assert backend.tokens == tokens + 100


def test_a_new_machine_knows_a_call_that_went_out_in_another_trace(machine, new_machine, backend):
    parent = Session().prompt(5)
    export = parent.fork(2).prompt(70)
    export.entries[0] |= {"parentSession": None, "timestamp": iso(START + HOUR)}
    export.write(machine.sessions)
    machine.upload()
    parent.write(machine.sessions)
    new_machine(backend).reading_back().upload(machine.sessions)
    assert backend.tokens == 150


def span_reads(backend):
    return sum(read["path"] == SPANS for read in backend.reads)


@pytest.mark.slow
def test_a_long_session_from_a_second_laptop(machine, new_machine, backend, version):
    tokens = write_long(machine.reading_back().sessions, 300)
    machine.upload()
    laptop = new_machine(backend).reading_back()
    assert laptop.run("upload", machine.sessions, "--quiet").stdout == ""
    assert laptop.json("verify", machine.sessions)["stored"] == len(backend.spans) == 1801
    assert backend.tokens == tokens


@pytest.mark.parametrize(("prompts", "copies"), [(250, 2), (15, 39)])
@pytest.mark.slow
def test_repeats_that_hide_spans_get_none_sent_again(
    machine, new_machine, backend, prompts, copies
):
    write_long(machine.reading_back().sessions, prompts)
    write_many(machine.sessions, 3)
    machine.upload()
    lost = next(span for span in backend.spans[21:] if span["name"].startswith("chat"))
    backend.lose(lambda span: span["id"] == lost["id"])
    backend.store(backend.spans[21:] * (copies - 1))
    assert new_machine(backend).reading_back().upload(machine.sessions)["sent"] == 2
    assert backend.spans[-1] == lost  # after its root, which now covers more


def test_a_session_dated_in_the_future_is_found(machine, new_machine, backend):
    Session(start=int(time.time() * 1000) + 40 * DAY).prompt().write(machine.sessions)
    machine.reading_back().upload()
    assert new_machine(backend).reading_back().upload(machine.sessions)["sent"] == 0


@pytest.mark.slow
def test_a_backfill_makes_few_reads(machine, backend, version):
    write_many(machine.reading_back().sessions, 200)
    backend.delete_project("test")
    assert machine.upload()["sent"] == len(backend.spans) == 1400
    assert len(backend.reads) <= 200 / 10


@pytest.mark.slow
def test_what_was_sent_is_read_once_and_its_gaps_sent_once_more(machine, backend, tokens):
    backend.fail_next(faults.swallow)
    machine.upload()
    assert machine.upload()["sent"] == 7
    assert (machine.upload()["sent"], backend.tokens) == (0, tokens)
    reads = span_reads(backend)
    assert (machine.upload()["sent"], span_reads(backend)) == (0, reads)


@pytest.mark.slow
def test_spans_that_are_never_stored_are_told_and_not_sent_for_ever(machine, backend, tokens):
    backend.fault = faults.swallow
    assert [machine.upload()["sent"] for _ in range(2)] == [21, 21]
    result = machine.upload(code=1)
    assert (result["sent"], result["rejected"], result["rejected_earlier"]) == (0, 21, 0)
    assert "retention" in result["problems"][0]
    assert machine.upload()["rejected_earlier"] == 21
    backend.fault = None
    assert machine.json("verify", "--repair")["repaired"] == 21
    assert (machine.upload()["rejected_earlier"], backend.tokens) == (0, tokens)


@pytest.mark.slow
def test_throttled_reads_are_waited_for(machine, new_machine, backend, version):
    tokens = write_long(machine.reading_back().sessions, 400)
    machine.upload()
    backend.throttle = 3, 1
    assert new_machine(backend).reading_back().upload(machine.sessions)["sent"] == 0
    assert backend.throttled and backend.tokens == tokens


def page(**metadata):
    last = {"has_more": False, "next_cursor": None, "query_complete": True}
    fields = {name: value for name, value in (last | metadata).items() if value != "left out"}
    body = json.dumps({"status": True, "result": {"table": [], "metadata": fields}})
    return status(200, body.encode(), Content_Type="application/json")


PASSING = {
    "throttled": status(429, Retry_After=60),
    "down": status(503),
    "hung up": faults.hang_up,
    "its own failure": status(400, b'{"code": "invalid", "message": "error fetching spans"}'),
    "an expired cursor": status(400, b'{"code": "cursor_expired"}'),
    "unfinished": page(query_complete=False),
    "degraded": page(query_status="degraded"),
    "an error code": page(query_error_code="read_budget_exceeded"),
    "inexact": page(ordering_exact=False),
    "no cursor": page(next_cursor="left out"),
    "more, but no cursor": page(has_more=True),
    "a cursor that stays": page(has_more=True, next_cursor="same"),
}


@pytest.mark.parametrize("how", PASSING)
def test_a_read_that_fails_or_may_be_incomplete_sends_nothing(machine, backend, tokens, how):
    machine.upload()
    write_many(machine.sessions, 4)
    backend.read_fault = PASSING[how]
    result = machine.upload("--retry-for", "0", "--quiet", code=75)
    assert (result["sent"], result["unchecked"], result["unsent"]) == (0, 28, 7)
    found = machine.json("verify", "--repair", "--retry-for", "0", code=75)
    assert (found["missing"], found["unknown"], backend.tokens) == (0, 28, tokens)


LASTING = {
    "FI_BASE_URL=http://HOST:8000": status(404),
    "not Future AGI's (HTTP 200, text/html)": faults.portal,
    "not Future AGI's (HTTP 200, no content type)": status(200, b'{"result": {"table": 1}}'),
    "keys were refused": status(403),
    "unknown parameter": status(400, b'{"detail": "unknown parameter"}'),
    "neither a cursor nor a total": page(has_more="left out", next_cursor="left out"),
    "filters: no": status(400, b'{"attr": "filters", "message": "filters: no"}'),
}


@pytest.mark.parametrize("cause", LASTING)
@pytest.mark.slow
def test_a_read_that_cannot_work_is_told_and_can_be_turned_off(machine, backend, tokens, cause):
    backend.read_fault = LASTING[cause]
    [problem] = machine.upload(code=1)["problems"]
    assert cause in problem and "--no-read-back" in problem and not backend.posts
    machine.upload("--no-read-back")
    reads, more = len(backend.reads), write_many(machine.sessions, 4)
    assert machine.run("upload", "--quiet").stdout == ""
    assert (backend.tokens, len(backend.reads)) == (more, reads)
    backend.read_fault = None
    backend.lose(lambda span: span["name"] == "pi.prompt")
    assert machine.upload("--read-back")["sent"] == 4


def test_verify_finds_and_repairs_just_the_gaps(machine, backend, version, tokens):
    machine.upload()
    first, last = backend.spans[0]["trace"], backend.spans[-1]["id"]
    backend.lose(lambda span: span["trace"] == first or span["id"] == last)
    found = machine.json("verify", code=1)
    assert (found["stored"], found["missing"], found["unknown"]) == (13, 8, 0)
    assert machine.json("verify", "--repair")["repaired"] == 8
    assert "Stored       21" in machine.run("verify").stdout
    assert (machine.upload()["sent"], len(backend.spans)) == (0, 21)


def test_verify_needs_a_read_address(machine):
    assert "FI_BASE_URL" in machine.run("verify", code=2).stderr


def test_resend_sends_again_and_says_what_that_doubles(machine, backend, tokens):
    machine.upload()
    assert "doubled" in machine.run("upload", "--resend").stderr
    assert backend.tokens == 2 * tokens


@pytest.mark.slow
def test_prompts_found_traced_live_are_left_out(machine, new_machine, backend):
    Session().prompt(1).prompt(20).write(machine.reading_back().sessions)
    (scratch := new_machine()).upload(machine.sessions)
    second = [span for span in scratch.backend.spans if span["start"] > START + 2500]
    backend.store([span | {"id": os.urandom(8).hex()} for span in second])
    assert [machine.upload()["traced_live"] for _ in range(2)] == [6, 6]
    assert backend.tokens == 42
    assert machine.json("verify")["missing"] == 0
    assert machine.upload("--include-live")["sent"] == 6


@pytest.mark.parametrize("folder", [".omp/agent/hooks/post", "shop/.omp/extensions"])
@pytest.mark.slow
def test_prompts_begun_while_the_extension_was_there_are_held(machine, backend, folder):
    now, cwd = int(time.time() * 1000), str(machine.home / "shop")
    session = (
        Session(start=now - 3 * HOUR, cwd=cwd, agent="omp").prompt(1).wait(2 * HOUR).prompt(20)
    )
    session.write(machine.reading_back().sessions)
    (extension := machine.home / folder / "futureagi-otlp.ts").parent.mkdir(parents=True)
    extension.touch()
    os.utime(extension, (now / 1000 - 7200,) * 2)
    assert "Traced live    6" in machine.run("upload").stdout
    extension.unlink()
    session.wait(2 * HOUR).prompt(300).write(machine.sessions)
    assert (machine.upload()["traced_live"], backend.tokens) == (6, 602)
    other = machine.upload("--dry-run", "--to", "otlp", "--destination", "other")
    assert other["traced_live"] == 0
    machine.upload("--include-live")
    assert backend.tokens == 642


def test_a_bundle_remembers_the_live_extension(machine, new_machine):
    Session(agent="omp").prompt().write(machine.sessions)
    (extension := machine.home / ".omp/agent/extensions/futureagi-otlp.ts").parent.mkdir(
        parents=True
    )
    extension.touch()
    os.utime(extension, (0, 0))
    machine.run("export", "-o", file := machine.home / "out.zip")
    assert new_machine().upload(file)["traced_live"] == 7


@pytest.mark.parametrize("fault", [status(502), faults.swallow, status(403)])
@pytest.mark.slow
def test_the_next_upload_finishes_a_repair_that_failed(machine, backend, tokens, fault):
    for _ in range(2):
        machine.upload()
    backend.lose(lambda span: True)
    backend.fault = fault
    machine.run("verify", "--repair", code=None)
    backend.fault = None
    assert (machine.upload()["sent"], len(backend.spans), backend.tokens) == (21, 21, tokens)


def test_a_server_that_ignores_cursors_is_read_by_page(machine, new_machine, backend):
    def without_cursors(handler, query):
        query.pop("cursor_mode", None)

    write_long(machine.reading_back().sessions, 100)
    backend.read_fault = without_cursors
    machine.upload()
    assert new_machine(backend).reading_back().upload(machine.sessions)["sent"] == 0
