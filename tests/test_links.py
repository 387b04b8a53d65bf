"""Slow links and proxies, on real sockets."""

import time

import pytest

from tests.support.backend import answers_after
from tests.support.link import Link
from tests.support.sessions import write_long, write_many


@pytest.mark.parametrize(
    ("bits_a_second", "buffers", "prompts"),
    [(1_000_000, False, 340), (500_000, False, 170), (500_000, True, 170)],
)
@pytest.mark.slow
def test_a_slow_link_only_makes_an_upload_slow(machine, backend, bits_a_second, buffers, prompts):
    """The session takes twice the timeout to cross."""
    tokens = write_long(machine.sessions, prompts)
    with Link(backend, bits_a_second, buffers) as link:
        result = machine.by_way_of(link).upload(FI_OTLP_TIMEOUT_MS=4000)
    assert link.carried * 8 / bits_a_second > 8
    assert (result["in_doubt"], backend.tokens, backend.repeated()) == (0, tokens, [])


@pytest.mark.slow
def test_a_request_that_makes_progress_is_not_timed_out(machine, backend):
    """The link slows down once requests have grown."""
    tokens = write_long(machine.sessions, 450)
    with Link(backend) as link:

        def slow_down(*_):
            if len(backend.posts[-1]["body"]) > 200_000:
                link.bits_a_second = 1_000_000

        backend.fault = slow_down
        result = machine.by_way_of(link).upload(FI_OTLP_TIMEOUT_MS=2000)
    assert max(len(post["body"]) for post in backend.posts) * 8 / link.bits_a_second > 2
    assert (result["in_doubt"], backend.tokens) == (0, tokens)


@pytest.mark.slow
def test_a_request_that_is_given_up_never_arrives(machine, backend):
    """All of it is in the kernel when the link stalls, and would arrive after the second copy."""
    tokens = write_long(machine.sessions, 15)
    with Link(backend) as link:
        link.is_up.clear()
        machine.by_way_of(link).upload("--retry-for", "0", code=75, FI_OTLP_TIMEOUT_MS=2000)
        link.is_up.set()
        machine.upload()
        time.sleep(0.5)
    assert backend.tokens == tokens


@pytest.mark.slow
def test_after_a_timeout_requests_are_smaller_and_fewer(machine, backend):
    write_long(machine.reading_back().sessions, 40)
    backend.fail_next(answers_after(3))
    machine.upload(FI_OTLP_TIMEOUT_MS=2000)
    first, *later = (len(post["body"]) for post in backend.posts)
    assert later[0] < first / 3 and not backend.repeated()


@pytest.mark.parametrize("as_proxy", [False, True])
@pytest.mark.parametrize("reads", [False, True])
def test_a_reply_that_is_lost_on_the_way_is_a_doubt(machine, backend, as_proxy, reads):
    tokens = write_many((machine.reading_back() if reads else machine).sessions, 3)
    with Link(backend) as link:
        link.loses_reply = iter([True, *[False] * 9]).__next__
        if as_proxy:
            machine.env["http_proxy"] = link.url
        else:
            machine.by_way_of(link)
        done = machine.run("upload", "--quiet")
    if reads:
        assert (done.stdout, backend.tokens) == ("", tokens)
    else:
        assert "In doubt" in done.stdout and max(backend.copies().values()) == 2


def test_a_proxy_that_is_down_leaves_no_doubt(machine, backend):
    tokens = write_many(machine.sessions, 3)
    with Link(backend) as link:
        pass
    assert machine.upload("--retry-for", "0", code=75, http_proxy=link.url)["in_doubt"] == 0
    assert (machine.upload()["in_doubt"], backend.tokens) == (0, tokens)


@pytest.mark.slow
def test_requests_grow_on_a_fast_link_but_not_past_a_gateways_limit(machine, backend):
    """nginx takes 1 MiB unless told otherwise."""
    tokens, refused = write_long(machine.sessions, 3000), []

    def limit(handler, _):
        return len(handler.body) > 1 << 20 and not refused.append(1) and handler.reply(413)

    backend.fault = limit
    machine.upload()
    assert 1 <= len(refused) <= 4 and backend.tokens == tokens
