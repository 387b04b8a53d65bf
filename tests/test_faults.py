"""Backends that fail, and runs that die."""

import resource
import signal
import socket
import subprocess
import threading
import time

import pytest

from tests.support import backend as faults
from tests.support.backend import status, stored_late, stored_then
from tests.support.sessions import Session, write_long, write_many


@pytest.fixture
def tokens(machine):
    return write_many(machine.sessions, 4)


def test_a_busy_backend_is_tried_again_when_it_asks(machine, backend, tokens):
    backend.fail_next(status(503, Retry_After=1), status(503))
    machine.upload()
    assert backend.posts[1]["at"] - backend.posts[0]["at"] >= 1
    assert backend.tokens == tokens


@pytest.mark.slow
def test_a_backend_that_stays_down_means_try_later(machine, backend, tokens):
    backend.fault = lambda handler, spans: len(backend.posts) > 1 and status(503)(handler, spans)
    assert machine.upload("--retry-for", "1", code=75)["sent"] == 7
    backend.fault = None
    account = machine.upload()
    assert (account["sent"], account["in_doubt"], backend.tokens) == (21, 0, tokens)


@pytest.mark.parametrize("variable", ["FI_OTLP_ENDPOINT", "FI_BASE_URL"])
def test_no_connection_means_try_later(machine, tokens, variable):
    del machine.env["FI_OTLP_ENDPOINT"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}/v1/traces"
        account = machine.upload("--retry-for", "0", code=75, **{variable: address})
    assert "refused" in account["problems"][0]


STOPS = {
    "keys were refused": status(403),
    "quota": status(429, b"Free tier limit"),
    "redirect": status(307, Location="/elsewhere"),
    "not OTLP (text/html)": faults.portal,
    "not OTLP (application/json)": status(200, b'{"login":true}', Content_Type="application/json"),
    "configuration": status(400, b"project lookup failed"),
    "FI_OTLP_ENDPOINT=http://HOST:4318": status(404),
}


@pytest.mark.parametrize("said", STOPS)
def test_what_needs_a_person_stops_at_once_and_loses_nothing(machine, backend, tokens, said):
    backend.fault = STOPS[said]
    assert said in machine.upload(code=1)["problems"][0]
    assert len(backend.posts) == 1
    backend.fault = None
    machine.upload()
    assert backend.tokens == tokens


def test_keys_reach_no_message_and_no_file(machine, tokens):
    for key, code in (("wrong-key-123", 1), ("wrong-key-123\nX: y", 2)):
        done = machine.run("upload", code=code, FI_API_KEY=key, FI_OTLP_DEBUG="1")
        assert "wrong-key" not in done.stdout + done.stderr
    machine.upload()
    kept = b"".join(file.read_bytes() for file in machine.data.rglob("*") if file.is_file())
    assert b"wrong-key" not in kept and b"test-secret-key" not in kept


def test_a_request_that_is_too_large_is_halved(machine, backend, tokens):
    backend.fault = lambda handler, spans: len(spans) > 2 and handler.reply(413)
    machine.upload()
    assert backend.tokens == tokens and not backend.repeated()


def test_a_refused_span_is_set_aside(machine, backend, tokens):
    Session(9).user().reply(1000, model="poison").write(machine.sessions)
    backend.fault = lambda handler, spans: (
        any("poison" in span["name"] for span in spans) and handler.reply(400, b"bad span")
    )
    account = machine.upload(code=1)
    assert (account["rejected"], account["sent"], backend.tokens) == (1, 31, tokens)
    assert "bad span" in account["problems"][0]
    requests = len(backend.posts)
    assert [machine.upload()["rejected_earlier"] for _ in range(2)] == [1, 1]
    assert len(backend.posts) == requests
    assert "bad span" in machine.run("status", "--check", code=1).stdout
    assert machine.upload("--set-aside", "dismiss")["rejected_earlier"] == 1
    assert "bad span" not in machine.run("status", "--check").stdout
    backend.fault = None
    assert machine.upload("--set-aside", "resend")["sent"] == 1
    assert (machine.upload()["rejected_earlier"], backend.tokens) == (0, tokens + 1000)


@pytest.mark.parametrize("accepted_first", [0, 1])
@pytest.mark.slow
def test_refusing_everything_condemns_no_span(machine, backend, tokens, accepted_first):
    backend.fault = lambda handler, _: len(backend.posts) > accepted_first and handler.reply(400)
    assert machine.upload(code=1)["rejected"] == 0
    backend.fault = None
    machine.upload()
    assert backend.tokens == tokens


def test_a_partial_success_is_not_sent_again(machine, backend, tokens):
    backend.fail_next(faults.partial)
    assert machine.upload(code=1)["rejected"] == 1
    assert machine.upload()["sent"] == 0
    assert len(backend.spans) == 27


DOUBTS = [*map(status, (408, 502, 503, 504)), faults.hang_up, faults.cut_off, faults.drip]
DOUBTS += [faults.drip_body]


@pytest.mark.parametrize("fault", [*DOUBTS, *map(stored_then, DOUBTS)])
def test_a_doubt_is_settled_by_reading_back(machine, backend, tokens, fault):
    backend.fail_next(fault)
    account = machine.reading_back().upload(FI_OTLP_TIMEOUT_MS=1000)
    assert (account["sent"], account["in_doubt"]) == (28, 0)
    assert len(backend.spans) == 28


@pytest.mark.slow
def test_a_doubt_that_is_stored_late_is_waited_for(machine, backend, tokens):
    """With the real waits, and the real 5 seconds of the backend's buffer."""
    backend.flush_after = 5
    backend.fail_next(lambda *_: False, stored_late(12, status(504)))
    assert machine.upload(FI_BASE_URL=backend.url)["sent"] == 28
    assert len(backend.spans) == 28


@pytest.mark.parametrize("version", ["august", "newer"])
@pytest.mark.slow
def test_a_long_session_that_is_always_stored_but_answered_504(machine, backend, version):
    tokens, backend.views.version = write_long(machine.sessions, 300), version
    backend.fault = stored_then(status(504))
    result = machine.upload("--retry-for", "20", FI_BASE_URL=backend.url)
    assert (result["sent"], result["in_doubt"]) == (1801, 0)
    assert (backend.tokens, len(backend.spans)) == (tokens, 1801)


def test_a_doubt_waits_while_it_cannot_be_read(machine, backend, tokens):
    def fail_from_now_on(handler, spans):
        backend.read_fault = status(500)
        return handler.reply(502)

    backend.fail_next(stored_then(fail_from_now_on))
    for _ in range(2):
        result = machine.reading_back().upload("--retry-for", "0", "--quiet", code=75)
        assert (result["in_doubt"], backend.tokens) == (7, tokens)
    backend.read_fault = None
    assert (machine.upload()["in_doubt"], backend.tokens) == (0, tokens)


def test_a_doubt_that_cannot_be_read_is_sent_again_and_told(machine, backend, tokens):
    backend.fail_next(status(502))
    done = machine.run("upload", "--quiet")
    assert "In doubt" in done.stdout and " 7 (" in done.stdout
    assert backend.tokens == tokens
    assert all(post["spans"] for post in backend.posts)


@pytest.mark.slow
def test_an_outage_uses_up_no_attempt(machine, backend, tokens):
    backend.fault = status(502)
    for _ in range(4):
        assert machine.upload("--retry-for", "0", code=75)["set_aside"] == 0
    assert sum(bool(post["spans"]) for post in backend.posts) == 4
    backend.fault = None
    machine.upload()
    assert backend.tokens == tokens


@pytest.mark.parametrize("empty_request", [lambda *_: False, status(400, b"no spans found")])
@pytest.mark.parametrize(("choice", "copies"), [("resend", 3), ("dismiss", 2)])
def test_a_second_doubt_is_set_aside(machine, backend, empty_request, choice, copies):
    write_many(machine.sessions, 1)
    backend.fault = lambda handler, spans: (
        stored_then(faults.hang_up) if spans else empty_request
    )(handler, spans)
    assert "--set-aside resend" in machine.upload(code=1)["problems"][0]
    assert [len(post["spans"]) for post in backend.posts] == [7, 0, 7]
    backend.fault = None
    write_many(machine.sessions, 2)
    later = machine.upload("--quiet")
    assert (later["sent"], later["set_aside"], later["in_doubt"]) == (7, 7, 7)
    assert "twice in doubt" in machine.run("status").stdout
    machine.upload("--set-aside", choice)
    assert machine.run("upload", "--quiet").stdout == ""
    assert backend.tokens == 4 + 2 * copies


@pytest.mark.slow
def test_a_backend_that_answers_in_11_seconds_is_waited_for(machine, backend):
    tokens, backend.fault = write_many(machine.sessions, 1), faults.answers_after(11)
    assert [machine.upload()["sent"] for _ in range(2)] == [7, 0]
    assert backend.tokens == tokens


@pytest.mark.slow
def test_a_backend_that_always_answers_too_late_gets_no_more_copies(machine, backend):
    tokens, backend.fault = write_many(machine.sessions, 1), faults.answers_after(2)
    for _ in range(3):
        result = machine.upload("--retry-for", "2", code=75, FI_OTLP_TIMEOUT_MS=1000)
    assert "silence for 1 s" in result["problems"][0] and backend.tokens == tokens


@pytest.mark.slow
def test_a_span_that_always_fails_holds_up_no_other(machine, backend):
    session = Session().prompt(1).prompt(2).user().reply(1000, model="poison").prompt(3)
    session.write(machine.reading_back().sessions)
    backend.fault = lambda handler, spans: (
        any("poison" in span["name"] for span in spans) and handler.reply(500)
    )
    assert machine.upload("--retry-for", "4", code=75)["unsent"] == 1
    assert backend.tokens == 12


def test_a_429_that_says_when_is_no_quota(machine, backend, tokens):
    backend.fail_next(status(429, Retry_After=1))
    assert machine.upload()["sent"] == 28


def stalled(machine, backend):
    """A run whose first request has been stored, and that waits for the reply."""
    arrived, release = threading.Event(), threading.Event()
    backend.fail_next(
        stored_then(lambda h, _: arrived.set() or (release.wait(60) and h.reply(200)))
    )
    process = machine.start("upload")
    assert arrived.wait(60)
    return process, release


def test_a_killed_run_is_finished_by_the_next(machine, backend, tokens):
    process, release = stalled(machine.reading_back(), backend)
    process.kill()
    process.communicate()
    release.set()
    machine.upload()
    assert len(backend.spans) == 28


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_leaves_nothing_in_doubt(machine, backend, tokens, interruption):
    process, release = stalled(machine, backend)
    process.send_signal(interruption)
    time.sleep(0.3)
    release.set()
    assert "interrupted" in process.communicate()[1]
    assert machine.upload()["in_doubt"] == 0
    assert len(backend.spans) == 28


def test_a_second_run_at_once_is_turned_away_but_a_report_is_not(machine, backend, tokens):
    process, release = stalled(machine, backend)
    assert "another run" in machine.run("upload", code=75).stderr
    assert machine.total()["total_tokens"] == tokens
    release.set()
    process.communicate()
    assert len(backend.spans) == 28


@pytest.mark.parametrize("room", [0, 9_000, 40_000, 100_000])
def test_a_full_disk_is_told_and_the_next_run_finishes(machine, backend, tokens, room):
    done = subprocess.run(
        [*machine.reading_back().command, "upload"],
        env=machine.env | {"PYTHONDONTWRITEBYTECODE": "1"},  # which the limit would cut short
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    machine.upload()
    assert backend.tokens == tokens


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:5000], lambda data: b"x" * len(data)]
)
def test_a_damaged_ledger_is_never_taken_for_an_empty_one(machine, backend, tokens, damage):
    machine.upload()
    [ledger] = (machine.data / "ledgers").glob("*.sqlite")
    ledger.write_bytes(damage(ledger.read_bytes()))
    assert f"{ledger} is damaged" in machine.run("upload", code=1).stderr
    assert backend.tokens == tokens


@pytest.mark.parametrize(("reads", "code"), [(False, 1), (True, 75)])
@pytest.mark.slow
def test_requests_that_always_fail_block_no_other(machine, backend, reads, code):
    write_many((machine.reading_back() if reads else machine).sessions, 8)
    oldest = {f"{n:012x}" for n in (6, 7, 8)}
    backend.fault = lambda handler, spans: (
        any(span["attributes"]["session.id"][-12:] in oldest for span in spans)
        and handler.reply(500)
    )
    machine.upload("--retry-for", "2", code=code)
    assert backend.tokens == 30


def test_a_resend_that_meets_doubts_still_sends_everything(machine, backend, tokens):
    machine.upload()
    backend.fail_next(*[status(502)] * 3)
    assert machine.upload("--resend")["sent"] == 28
    assert backend.tokens == 2 * tokens


def test_ctrl_c_ends_a_wait_to_retry(machine, backend, tokens):
    tried = threading.Event()
    backend.fault = lambda handler, _: tried.set() or handler.reply(503, b"", {"Retry-After": 300})
    process = machine.start("upload")
    assert tried.wait(60)
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert "interrupted" in process.communicate(timeout=60)[1]


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_reply(machine, backend, tokens):
    process, release = stalled(machine.reading_back(), backend)
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)
    assert "interrupted" in process.communicate(timeout=30)[1]
    release.set()
    machine.upload()
    assert len(backend.spans) == 28


def test_a_hang_up_is_ignored_under_nohup(machine, backend, tokens):
    machine.command = ["nohup", *machine.command]
    process, release = stalled(machine, backend)
    process.send_signal(signal.SIGHUP)
    release.set()
    process.communicate()
    assert (process.returncode, backend.tokens) == (0, tokens)
