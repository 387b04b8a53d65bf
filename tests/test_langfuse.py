"""`--to langfuse`, and the settings of all named backends. The others' servers are real ones."""

import base64
import time

import pytest

from replay import api
from replay.deliver.backends import langfuse
from tests.support.backend import hang_up, portal, stored_then, total
from tests.support.langfuse import Langfuse
from tests.support.machine import HURRIED, SAMPLES
from tests.support.markers import everything_in
from tests.support.sessions import DAY, START, Session, write_long, write_many

TO = ("--to", "langfuse")


@pytest.fixture(params=[4, 3])
def server(request):
    return Langfuse(request.param)


@pytest.fixture
def laptop(new_machine):
    def make(server):
        machine = new_machine(server)
        machine.env |= server.env()
        machine.command = HURRIED
        return machine

    return make


def as_plain_otlp(server):
    login = base64.b64encode(b"pk-lf-first:sk-lf-first-secret").decode()
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{server.url}/api/public/otel",
        "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Basic%20{login}",
    }


def test_a_key_in_a_header_is_redacted_from_content(machine, backend):
    Session().user("try plain-words-as-a-key").reply().write(machine.sessions)
    machine.upload("--with-content", PHOENIX_CLIENT_HEADERS="a=b,x=Bearer%20plain-words-as-a-key")
    assert {span["attributes"].get("input.value") for span in backend.spans} == {
        None,
        "try [REDACTED]",
    }


@pytest.mark.slow
def test_tokens_and_cost_arrive_once_from_any_laptop(laptop, server):
    machine = laptop(server)
    first = machine.upload(SAMPLES, *TO)
    assert first["url"] == f"{server.url}/project/id-one/sessions"
    assert server.posts[0]["headers"]["x-langfuse-ingestion-version"] == "4"
    for other in (machine, laptop(server)):
        again = other.upload(SAMPLES, *TO)
        assert (again["requests"], again["already_there"]) == (0, first["sent"])
    expected = machine.total(SAMPLES)
    assert server.tokens == expected["total_tokens"]
    assert total(server.spans, "gen_ai.usage.cost") == pytest.approx(expected["cost"])
    assert {span["name"] for span in server.spans if not span["parent"]} == {
        "pi.prompt",
        "omp.prompt",
    }
    assert b"-lf-first" not in everything_in(machine.data)


@pytest.mark.slow
def test_a_backfill_takes_few_reads_and_waits_when_throttled(laptop, server):
    machine = laptop(server)
    tokens = write_many(machine.sessions, 100) + write_long(machine.sessions, 300)
    server.throttle = 3, 0.5
    assert machine.upload(*TO)["sent"] == 2400
    assert len(server.reads) <= 5
    assert machine.upload(*TO)["requests"] == 0
    assert laptop(server).upload(machine.sessions, *TO)["requests"] == 0
    assert len(server.reads) <= {4: 24, 3: 64}[server.version]
    assert server.throttled and server.tokens == tokens


@pytest.mark.slow
def test_a_time_full_of_others_spans_is_read_by_trace(laptop):
    server = Langfuse(3)
    machine = laptop(server)
    tokens = write_many(machine.sessions, 11, apart=1000)
    machine.upload(*TO)
    theirs = {"trace": "f" * 32, "start": START, "attributes": {}, "parent": ""}
    server.store(
        [theirs | {"id": f"{n:016x}", "resource": {"project_name": "one"}} for n in range(9000)]
    )
    server.reads.clear()
    assert laptop(server).upload(machine.sessions, *TO)["requests"] == 0
    assert len(server.reads) < 50 and server.tokens == tokens


@pytest.mark.slow
def test_a_lost_reply_is_read_back_and_a_gap_repaired(laptop, server):
    machine = laptop(server)
    tokens = write_many(machine.sessions, 3)
    server.fail_next(stored_then(hang_up))
    assert machine.upload(*TO)["requests"] == 1
    server.lose(lambda span: span["name"] == "chat large")
    assert machine.json("verify", *TO, code=1)["missing"] == 6
    assert machine.json("verify", *TO, "--repair")["repaired"] == 6
    assert server.tokens == tokens and not server.repeated()


def test_other_keys_are_another_destination_or_the_same(laptop, server):
    machine = laptop(server)
    tokens = write_many(machine.sessions, 2)
    server.logins |= {
        "pk-lf-rotated": ("sk-lf-rotated", "one"),
        "pk-lf-other": ("sk-lf-other", "two"),
    }
    sent = [machine.upload(*TO, **server.env(key))["sent"] for key in server.logins]
    assert sent == [12, 0, 12]
    assert server.tokens == 2 * tokens and not server.repeated()


@pytest.mark.slow
def test_a_switch_from_plain_otlp_waits_for_what_is_not_listed_yet(laptop, server):
    machine = laptop(server)
    session = Session().prompt()
    session.write(machine.sessions)
    machine.env |= as_plain_otlp(server)
    server.flush_after = 5
    machine.upload("--to", "otlp")
    session.prompt().write(machine.sessions)
    assert machine.upload(*TO)["sent"] == 7
    server.flush_after = 0
    assert server.tokens == 400 and len({span["trace"] for span in server.spans}) == 1


@pytest.fixture
def cloud(laptop, monkeypatch):
    """A laptop with one session, which is older than its plan lists."""
    machine = laptop(server := Langfuse())
    monkeypatch.setattr(langfuse.Langfuse, "listed_days", 30)
    monkeypatch.setattr(langfuse.Langfuse, "storing_seconds", 0.2)
    server.lists_since = time.time() * 1000 - 30 * DAY
    server.logins |= {"pk-lf-rotated": ("sk-lf-new", "one"), "pk-lf-other": ("sk-lf-two", "two")}
    Session(1, round(server.lists_since) - DAY).prompt().write(machine.sessions)
    return machine


def test_what_the_plan_does_not_list_is_not_sent_again(cloud):
    assert [cloud.send(to="langfuse").sent for _ in range(2)] == [6, 0]
    found = api.verify(to="langfuse", repair=True, config=cloud.config)
    assert (found.stored, found.unknown, found.repaired) == (0, 6, 0)
    cloud.env |= cloud.backend.env("pk-lf-rotated")
    assert cloud.send(to="langfuse").sent == 0
    assert cloud.backend.tokens == 200


def test_what_the_plan_does_not_list_still_reaches_another_project(cloud):
    for key in ("pk-lf-first", "pk-lf-other"):
        cloud.env |= cloud.backend.env(key)
        assert cloud.send(to="langfuse", destination="one ledger").sent == 6


@pytest.mark.parametrize(("key", "sent"), [("pk-lf-first", 0), ("pk-lf-other", 6)])
def test_a_switch_knows_the_project_of_unlisted_spans_by_its_keys(cloud, monkeypatch, key, sent):
    monkeypatch.setattr(langfuse.Langfuse, "plain_otlp_seconds", 0)
    cloud.env |= as_plain_otlp(cloud.backend) | cloud.backend.env(key)
    cloud.send(to="otlp")
    assert cloud.send(to="langfuse").sent == sent


def test_a_doubt_that_the_plan_does_not_list_is_set_aside(cloud):
    cloud.backend.fail_next(stored_then(hang_up))
    result = api.upload(to="langfuse", config=cloud.config)
    assert (result.exit_code, result.set_aside, cloud.backend.tokens) == (1, 6, 200)
    assert cloud.send(to="langfuse", set_aside="dismiss").sent == 0


def test_bad_keys_and_a_login_page_each_get_a_line(laptop, server):
    machine = laptop(server)
    write_many(machine.sessions, 1)
    said = machine.run("upload", *TO, code=1, LANGFUSE_SECRET_KEY="sk-lf-mistyped").stderr
    assert said.count("\n") == 1 and "the keys were refused" in said and "mistyped" not in said
    server.fault = portal
    assert "login page" in machine.run("upload", *TO, code=1).stderr


@pytest.mark.parametrize("command", ["upload", "verify", "schedule"])
@pytest.mark.parametrize(
    ("to", "needed"),
    [
        ("phoenix", "PHOENIX_COLLECTOR_ENDPOINT"),
        ("mlflow", "MLFLOW_TRACKING_URI, MLFLOW_EXPERIMENT_NAME"),
        ("langfuse", "LANGFUSE_PUBLIC_KEY, LANGFUSE_SECRET_KEY, LANGFUSE_BASE_URL"),
    ],
)
def test_missing_settings_are_named(machine, command, to, needed):
    assert f"not set: {needed}." in machine.run(command, "--to", to, code=2).stderr


@pytest.mark.parametrize(
    ("to", "address"),
    [
        ("phoenix", "PHOENIX_COLLECTOR_ENDPOINT"),
        ("mlflow", "MLFLOW_TRACKING_URI"),
        ("langfuse", "LANGFUSE_BASE_URL"),
    ],
)
def test_another_kind_of_server_gets_no_span(new_machine, to, address):
    machine = new_machine()
    machine.backend.future_agi = False
    write_many(machine.sessions, 1)
    settings = {
        "LANGFUSE_PUBLIC_KEY": "pk",
        "LANGFUSE_SECRET_KEY": "sk",
        address: machine.backend.url,
    }
    said = machine.run("upload", "--to", to, code=1, MLFLOW_EXPERIMENT_NAME="x", **settings).stderr
    assert said.count("\n") == 1 and f"{address} is the address" in said
    assert not machine.backend.posts
