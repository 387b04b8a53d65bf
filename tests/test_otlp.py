"""`--to otlp`, and the standard variables."""

import ssl
import subprocess
import time

import pytest

from tests.support.backend import Backend, by_id, portal, status, stored_then
from tests.support.machine import SAMPLES
from tests.support.sessions import HOUR, Session, write_many


@pytest.fixture
def machine(new_machine):
    machine = new_machine(Backend(future_agi=False))
    machine.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = machine.backend.url
    write_many(machine.sessions, 2)
    return machine


def test_the_standard_variables_are_honoured_and_our_keys_stay_home(machine, backend):
    (machine.home / ".netrc").write_text("default login someone password else\n")
    machine.upload(
        *("--to", "otlp"),
        OTEL_EXPORTER_OTLP_HEADERS="ignored=1",
        OTEL_EXPORTER_OTLP_TRACES_HEADERS="Authorization=Basic%20abc==, x-team = shop",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_RESOURCE_ATTRIBUTES="deployment.environment=a%2Cb",
    )
    [post] = backend.posts
    headers = post["headers"]
    assert (post["path"], headers["Content-Encoding"]) == ("/v1/traces", "gzip")
    assert (headers["Authorization"], headers["x-team"]) == ("Basic abc==", "shop")
    assert headers["X-Api-Key"] is headers["ignored"] is None
    assert post["spans"][0]["resource"]["deployment.environment"] == "a,b"


def test_the_variables_alone_do_not_pick_otlp(machine, backend):
    machine.run("upload", code=2, FI_API_KEY=None)
    assert not backend.posts


@pytest.mark.slow
def test_json_carries_the_same_spans(machine, new_machine, backend):
    machine.upload(
        SAMPLES, "--to", "otlp", "--with-content", OTEL_EXPORTER_OTLP_PROTOCOL="http/json"
    )
    (other := new_machine()).upload(SAMPLES, "--with-content")
    assert backend.posts[0]["headers"]["Content-Type"] == "application/json"
    assert by_id(backend.spans) == by_id(other.backend.spans)


@pytest.mark.parametrize(
    "wrong",
    [
        "PROTOCOL=grpc",
        "ENDPOINT=localhost:4318",
        "TIMEOUT=soon",
        "TIMEOUT=30",
        "HEADERS=x",
        "CERTIFICATE=/no",
    ],
)
def test_a_wrong_setting_is_named(machine, wrong):
    name, value = f"OTEL_EXPORTER_OTLP_{wrong}".split("=")
    assert name in machine.run("upload", "--to", "otlp", code=2, **{name: value}).stderr


def test_429_is_a_rate_limit_here(machine, backend):
    backend.fail_next(status(429))
    assert machine.upload("--to", "otlp")["sent"] == 14


def test_a_timeout_in_seconds_is_refused(machine):
    done = machine.run("upload", "--to", "otlp", code=2, OTEL_EXPORTER_OTLP_TIMEOUT=999)
    assert "milliseconds" in done.stderr


LANGFUSE = b'{"name":"otel-ingestion-job","data":{"payload":{"data":{"fileKey":"x.json"}}}}'


@pytest.mark.parametrize(
    "success",
    [
        status(200, LANGFUSE, Content_Type="application/json; charset=utf-8"),
        status(200, b"OK", Content_Type="text/plain"),
        status(202),
        status(204),
    ],
)
def test_any_2xx_that_is_no_web_page_is_a_success(machine, backend, success):
    backend.fault = stored_then(success)
    assert [machine.upload("--to", "otlp")["sent"] for _ in range(2)] == [14, 0]
    assert len(backend.spans) == 14


@pytest.mark.parametrize("page", [portal, status(200, b"\n<!doctype html>")])
def test_a_web_page_is_none_and_uses_up_nothing(machine, backend, page):
    backend.fault = page
    for _ in range(3):
        assert "login page" in machine.upload("--to", "otlp", code=1)["problems"][0]
    backend.fault = None
    assert machine.upload("--to", "otlp")["sent"] == len(backend.spans) == 14


def test_a_partial_success_in_json_is_told(machine, backend):
    answer = b'{"partialSuccess": {"rejectedSpans": "2", "errorMessage": "too old"}, "id": 1}'
    backend.fail_next(status(202, answer, Content_Type="application/json"))
    result = machine.upload("--to", "otlp", code=1)
    assert (result["sent"], result["rejected"]) == (12, 2) and "too old" in result["problems"][0]


def test_old_spans_come_with_a_warning(machine):
    assert "Datadog" in machine.run("upload", "--to", "otlp").stderr
    Session(9, int(time.time() * 1000) - HOUR).prompt().write(machine.sessions)
    assert machine.run("upload", "--to", "otlp").stderr == ""


def test_a_proxy_is_used(machine, new_machine, backend):
    proxy = new_machine(Backend(future_agi=False)).backend
    machine.upload("--to", "otlp", http_proxy=proxy.url)
    assert (proxy.posts[0]["path"], backend.posts) == (f"{backend.url}/v1/traces", [])


def test_a_private_ca_and_a_client_certificate(new_machine, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    machine = new_machine(Backend(future_agi=False, tls=tls))
    write_many(machine.sessions, 1)
    machine.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = machine.backend.url
    assert "not trusted" in machine.upload("--to", "otlp", code=1)["problems"][0]
    machine.upload(
        *("--to", "otlp"),
        OTEL_EXPORTER_OTLP_CERTIFICATE=certificate,
        OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=certificate,
        OTEL_EXPORTER_OTLP_CLIENT_KEY=key,
    )
    assert len(machine.backend.spans) == 7
