"""No change of settings silently sends everything again, or silently sends nothing."""

import time

import pytest

from tests.support.backend import Backend, status, stored_then, total
from tests.support.markers import everything_in
from tests.support.sessions import Session, write_many

OTLP = "--to", "otlp"


@pytest.fixture
def tokens(machine):
    return write_many(machine.sessions, 3)


def tokens_of(backend, project):
    return total(backend.spans_of(project), "gen_ai.usage.total_tokens")


def with_new_keys(machine):
    machine.env["FI_API_KEY"] = "new-api-key"
    machine.backend.keys = "new-api-key", machine.backend.keys[1]


@pytest.mark.parametrize("ledger", [(), ("--destination", "one")])
@pytest.mark.slow
def test_a_second_project_gets_its_own_spans(machine, backend, tokens, ledger):
    machine.reading_back().upload(*ledger, FI_PROJECT_NAME="trial")
    unsent = machine.json("verify", *ledger, code=1, FI_PROJECT_NAME="prod")
    assert unsent["missing"] == 21 and "no such project" in unsent["problems"][0]
    result = machine.upload(*ledger, FI_PROJECT_NAME="prod")
    assert (result["sent"], result["already_there"]) == (21, 0)
    assert machine.json("verify", *ledger, FI_PROJECT_NAME="prod")["stored"] == 21
    assert machine.upload(*ledger, FI_PROJECT_NAME="trial")["sent"] == 0
    assert tokens_of(backend, "trial") == tokens_of(backend, "prod") == tokens


@pytest.mark.slow
def test_a_project_is_known_by_its_whole_name(machine, backend, tokens):
    machine.reading_back().upload(FI_PROJECT_NAME="prod-eu")
    assert machine.upload(FI_PROJECT_NAME="prod")["sent"] == 21


def test_a_first_upload_tells_what_will_be_seen(machine, tokens):
    told = machine.reading_back().run("upload").stderr
    assert "will show 0 tokens" in told and "over 30 days old" in told
    assert machine.run("upload").stderr == ""


@pytest.mark.parametrize("is_remade", [False, True])
@pytest.mark.parametrize("command", [["upload"], ["verify", "--repair"]])
@pytest.mark.slow
def test_a_deleted_project_gets_its_spans_again(machine, backend, tokens, is_remade, command):
    for _ in range(2):
        machine.reading_back().upload()
    backend.delete_project("test")
    if is_remade:
        backend.project_id("test")
    result = machine.json(*command)
    assert result.get("sent") == 21 or (result["missing"], result["repaired"]) == (21, 21)
    assert (machine.upload()["sent"], len(backend.spans), backend.tokens) == (0, 21, tokens)


def test_a_project_that_never_appears_is_told_and_sent_no_usage(machine, backend, tokens):
    machine.reading_back().upload()
    with_new_keys(machine)
    backend.elsewhere.add("test")
    assert "another workspace" in machine.upload(code=1)["problems"][0]
    backend.elsewhere.clear()
    assert (machine.upload()["sent"], backend.tokens) == (0, tokens)


@pytest.mark.parametrize("fault", [status(504), stored_then(status(504))])
def test_a_doubt_about_a_projects_first_span(machine, backend, tokens, fault):
    machine.reading_back()
    backend.delete_project("test")
    backend.fail_next(fault)
    assert machine.upload()["sent"] == len(backend.spans) == 21


@pytest.mark.parametrize("same_account", [True, False])
def test_reading_back_tells_a_rotation_from_another_account(machine, backend, tokens, same_account):
    machine.reading_back().upload()
    if not same_account:
        backend.delete_project("test")
    assert "keys were refused" in machine.upload(code=1, FI_API_KEY="new-api-key")["problems"][0]
    with_new_keys(machine)
    assert machine.upload()["sent"] == (0 if same_account else 21)
    assert (backend.tokens, len(backend.spans)) == (tokens, 21)


def test_new_keys_are_asked_about_where_nothing_can_be_read(machine, tokens):
    machine.upload()
    with_new_keys(machine)
    assert "--same-account" in machine.upload(code=1)["problems"][0]
    assert "credentials" in machine.run("status").stdout
    assert machine.upload("--same-account")["sent"] == machine.upload()["sent"] == 0


@pytest.fixture
def otlp(new_machine):
    machine = new_machine(Backend(future_agi=False))
    del machine.env["FI_PROJECT_NAME"]
    machine.env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{machine.backend.url}/a/v1/traces"
    write_many(machine.sessions, 3)
    machine.upload(*OTLP)
    return machine


def changed(machine, change):
    variable = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    url = machine.env[variable]
    return {
        "path": {variable: url.replace("/a/", "/b/")},
        "query": {variable: f"{url}?tenant=b"},
        "host": {variable: url.replace("127.0.0.1", "localhost")},
        "project": {"FI_PROJECT_NAME": "shop"},
    }[change]


@pytest.mark.parametrize("change", ["path", "query", "host", "project"])
def test_a_changed_address_is_asked_about(otlp, change):
    settings, backend = changed(otlp, change), otlp.backend
    for _ in range(2):
        [question] = otlp.upload(*OTLP, "--quiet", code=1, **settings)["problems"]
    assert "--same-account" in question and "--destination NAME" in question
    assert "stop and ask" in otlp.run("status", *OTLP, **settings).stdout
    assert len(backend.spans) == 21
    assert "would stop and ask" in otlp.run("upload", *OTLP, "--dry-run", **settings).stderr
    told = otlp.run("upload", *OTLP, "--destination", "b", "--quiet", **settings).stderr
    assert "gets them all" in told and len(backend.spans) == 42


@pytest.mark.parametrize("change", ["host", "project"])
def test_two_spellings_of_one_place_share_a_ledger(otlp, change):
    settings = changed(otlp, change)
    assert otlp.upload(*OTLP, "--same-account", **settings)["sent"] == 0
    for count, spelling in ((4, settings), (5, {}), (6, settings)):
        tokens = write_many(otlp.sessions, count)
        assert otlp.upload(*OTLP, **spelling)["sent"] == 7
    assert otlp.backend.tokens == tokens


def test_a_forgotten_ledger_name_is_asked_about(machine, tokens):
    machine.upload("--destination", "team")
    assert "has been sent spans" in machine.upload(code=1)["problems"][0]


def test_another_port_is_another_place(otlp, new_machine):
    other = new_machine(Backend(future_agi=False)).backend
    assert otlp.upload(*OTLP, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=other.url)["sent"] == 21


@pytest.mark.slow
def test_a_respelt_host_that_can_be_read_needs_no_question(machine, backend, tokens):
    machine.reading_back().upload()
    url = backend.url.replace("127.0.0.1", "localhost")
    assert machine.upload(FI_BASE_URL=url, FI_OTLP_ENDPOINT=None)["already_there"] == 21


def test_a_key_in_the_address_reaches_no_message_and_no_file(otlp):
    url = f"{otlp.backend.url}/receiver-token-123456/v1/traces?key=key-123456"
    write_many(otlp.sessions, 4)
    otlp.backend.fault = lambda handler, _: handler.reply(502, handler.path.encode())
    settings = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url}
    done = otlp.run("upload", *OTLP, "--same-account", "--retry-for", "0", code=75, **settings)
    assert "HTTP 502" in done.stderr and "-123456" not in done.stdout + done.stderr
    assert b"-123456" not in everything_in(otlp.data)


@pytest.mark.slow
def test_a_run_that_only_failed_does_not_turn_reading_off(machine, new_machine, backend, tokens):
    machine.reading_back().upload()
    laptop = new_machine(backend).reading_back()
    assert "--no-read-back" not in laptop.run("upload", code=1, FI_API_KEY="typo").stderr
    laptop.upload(machine.sessions, "--no-read-back", code=1, FI_API_KEY="typo")
    assert (laptop.upload(machine.sessions)["read_back"], backend.tokens) == (True, tokens)


def test_new_keys_count_only_once_something_has_been_read_with_them(machine, backend, tokens):
    machine.reading_back().upload()
    with_new_keys(machine)
    backend.projects["test"], backend.read_fault = "another-id", status(403)
    machine.upload(code=1)
    assert "credentials" in machine.upload("--no-read-back", code=1)["problems"][0]


def test_with_no_project_yet_sessions_are_still_counted(machine, backend):
    Session(start=int(time.time() * 1000)).prompt().write(machine.reading_back().sessions)
    backend.delete_project("test")
    assert (machine.json("upload")["held_back"], backend.projects) == (6, {})
    (extension := machine.home / ".pi/agent/extensions/futureagi-otlp.ts").parent.mkdir()
    extension.touch()
    assert machine.upload()["sent"] == 7  # what was traced live went to no such project
