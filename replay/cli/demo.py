import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import replay
from replay import api
from replay.cli import console
from replay.config import Config
from replay.render.reports import usage_table
from replay.render.text import money, plural


def add_arguments(parser: ArgumentParser) -> None:
    """The demo takes no flags."""


def samples() -> Path:
    """The folder of sample sessions: inside the package in a wheel, beside it in a checkout."""
    package = Path(replay.__file__).parent
    return next(
        p for p in (package / "sample_sessions", package.parent / "sample_sessions") if p.exists()
    )


def run(args: Namespace) -> int:
    from replay.cli.demo_receiver import Receiver
    from replay.render.story import story
    from replay.rollup.folding import lines

    with tempfile.TemporaryDirectory() as home, Receiver() as receiver:
        endpoint = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": receiver.url}
        config = Config({"REPLAY_HOME": home, "no_proxy": "127.0.0.1", **endpoint})
        print(f"1. Uploading the sample sessions to a receiver at {receiver.url}\n")
        first = api.upload(samples(), to="otlp", settle=0, config=config)
        print(f"Sent {plural(first.sent, 'span')} of {plural(first.sessions, 'session')}.\n")

        parents = (span.get("replay.parent.session.id") for span in receiver.spans)
        with api.reporting(samples(), config=config) as reporter:
            tree = reporter.tree(next(filter(None, parents)), with_text=True)
            totals = reporter.usage("agent", "model")
        print("2. One of the sessions, as `replay show` reads it from its files\n")
        print(story(tree, lines(tree.root), reporter.job.selection, console.width()))
        print(f"\n3. The totals\n\n{usage_table(totals, console.width())}")
        tokens, cost = (
            receiver.sum_of(f"gen_ai.{k}") for k in ("usage.total_tokens", "cost.total")
        )
        print(f"The receiver counted {tokens:,.0f} tokens and {money(cost)}.")

        requests = receiver.requests
        second = api.upload(samples(), to="otlp", settle=0, config=config)
        print("\n4. Uploading again\n")
        sent, made = plural(second.sent, "span"), plural(receiver.requests - requests, "request")
        print(f"Sent {sent} in {made}: {second.already_there:,} were already there.")
    for problem in (*first.all_problems, *second.all_problems):
        console.complain(problem)
    return first.exit_code or second.exit_code
