"""The backend as the authority: new machines, gaps, changed keys and live tracing."""

import os
import time

import pytest

from tests.support import backend as faults
from tests.support.backend import status
from tests.support.sessions import HOUR, START, Session, iso, write_many


@pytest.fixture
def tokens(machine):
    return write_many(machine.reading_back().sessions, 3)


def test_a_new_machine_adopts_what_is_there(machine, new_machine, backend, tokens):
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


def test_a_backfill_is_read_once_and_its_gaps_sent_once_more(machine, backend, tokens):
    backend.fail_next(faults.swallow)
    machine.upload()
    assert machine.upload()["sent"] == 7
    assert backend.tokens == tokens
    reads = len(backend.reads)
    assert (machine.upload()["sent"], len(backend.reads)) == (0, reads)


def test_a_failing_read_is_no_proof_of_a_gap(machine, backend, tokens):
    machine.upload()
    backend.read_fault = status(400, b"error retrieving trace")
    assert machine.upload()["sent"] == 0
    found = machine.json("verify", "--repair", code=75)
    assert (found["missing"], found["unknown"], backend.tokens) == (0, 21, tokens)


def test_verify_finds_and_repairs_just_the_gaps(machine, backend, tokens):
    machine.upload()
    first, last = backend.spans[0]["trace"], backend.spans[-1]["id"]
    backend.lose(lambda span: span["trace"] == first or span["id"] == last)
    found = machine.json("verify", code=1)
    assert (found["stored"], found["missing"], found["unknown"]) == (13, 8, 0)
    assert machine.json("verify", "--repair")["repaired"] == 8
    assert "Stored       21" in machine.run("verify").stdout
    assert (machine.upload()["sent"], len(backend.spans)) == (0, 21)


def test_a_large_trace_is_not_waited_on(machine, backend):
    session = Session()
    for _ in range(200):
        session.prompt()
    session.write(machine.reading_back().sessions)
    machine.upload()
    reads = len(backend.reads)
    assert "may never be readable" in machine.run("verify").stderr
    assert len(backend.reads) == reads + 1


def test_verify_needs_a_read_address(machine):
    assert "FI_BASE_URL" in machine.run("verify", code=2).stderr


def test_resend_sends_again_and_says_what_that_doubles(machine, backend, tokens):
    machine.upload()
    assert "doubled" in machine.run("upload", "--resend").stderr
    assert backend.tokens == 2 * tokens


@pytest.mark.parametrize("same_account", [True, False])
def test_reading_back_tells_a_rotation_from_another_account(machine, backend, tokens, same_account):
    machine.upload()
    backend.lose(lambda span: not same_account)
    machine.env["FI_API_KEY"] = "new-api-key"
    assert "keys were refused" in machine.upload(code=1)["problems"][0]
    backend.keys = "new-api-key", backend.keys[1]
    machine.upload()
    assert (backend.tokens, len(backend.spans)) == (tokens, 21)


def test_new_keys_are_asked_about_where_nothing_can_be_read(machine, backend):
    write_many(machine.sessions, 1)
    machine.upload()
    machine.env["FI_API_KEY"], backend.keys = "new-api-key", ("new-api-key", backend.keys[1])
    assert "--same-account" in machine.upload(code=1)["problems"][0]
    assert machine.upload("--same-account")["sent"] == machine.upload()["sent"] == 0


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


def test_new_keys_during_a_read_outage_double_nothing(machine, backend, tokens):
    machine.upload()
    machine.env["FI_API_KEY"], backend.keys = "new-api-key", ("new-api-key", backend.keys[1])
    backend.read_fault = status(400, b"error retrieving trace")
    assert "--same-account" in machine.upload(code=1)["problems"][0]
    backend.read_fault = None
    assert (machine.upload()["sent"], backend.tokens) == (0, tokens)


def test_a_bundle_remembers_the_live_extension(machine, new_machine):
    Session(agent="omp").prompt().write(machine.sessions)
    (extension := machine.home / ".omp/agent/extensions/futureagi-otlp.ts").parent.mkdir(
        parents=True
    )
    extension.touch()
    os.utime(extension, (0, 0))
    machine.run("export", "-o", file := machine.home / "out.zip")
    assert new_machine().upload(file)["traced_live"] == 7
