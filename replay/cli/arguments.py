"""Flags that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from replay.agents import AGENTS
from replay.cli.console import Console, is_terminal
from replay.config import Config
from replay.deliver import backends
from replay.deliver.options import RETRY_SECONDS, SETTLE_MINUTES, TRACES_CHOICES
from replay.job import Options
from replay.runtime.watcher import Watcher
from replay.teams.attribution import by_key


def amount(text: str) -> float:
    try:
        if 0 <= float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def pair(text: str) -> str:
    key, mark, _ = text.partition("=")
    if not (key and mark):
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE, as in repo=shop")
    return text


def add_where(parser: ArgumentParser, keys: str) -> None:
    text = f"only what has this {keys}; takes * and may be repeated"
    parser.add_argument(
        "--where", type=pair, action="append", default=[], metavar="KEY=VALUE", help=text
    )


def add_people(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument("--people", metavar="FILE", help=f"a CSV with a user column: {purpose}")


def add_sources(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        default=[],
        metavar="PATH",
        help="a folder, session file, recording, bundle or URL (default: the usual folders)",
    )
    add = parser.add_argument_group("selection").add_argument
    add(
        "--since", metavar="DAY", help="YYYY-MM-DD, YYYY-MM, today, yesterday, or days ago as in 7d"
    )
    add("--until", metavar="DAY", help="the last day, included")
    add("--tz", metavar="ZONE", help="the zone of the days (default: local)")
    add("--agent", choices=AGENTS, help="only this agent's sessions")
    add("--user", metavar="NAME", help="label sessions that have no user.id with this")
    add("--scheduler", metavar="ADDRESS", help="run the batches on this Dask cluster")
    add_where(parser, "user, repo, label or other key")


def add_sending(parser: ArgumentParser) -> None:
    """Adds the flags of the commands by which spans leave the machine."""
    add_sources(parser)
    add_content(parser)
    parser.add_argument(
        "--settle",
        type=amount,
        default=SETTLE_MINUTES,
        metavar="MINUTES",
        help="quiet time until a last prompt is final (default: %(default)s; 0: at once)",
    )


def add_content(parser: ArgumentParser) -> None:
    text = "include redacted prompts, answers, arguments and results"
    parser.add_argument("--with-content", action="store_true", help=text)


def add_destination(parser: ArgumentParser) -> None:
    text = f"the kind of backend (default: {backends.DEFAULT})"
    parser.add_argument("--to", choices=backends.NAMES, default=backends.DEFAULT, help=text)
    parser.add_argument("--destination", metavar="NAME", help="use the ledger of this name")
    add_traces(parser, "prompt for Phoenix, MLflow and Langfuse")


def add_traces(parser: ArgumentParser, default: str) -> None:
    text = f"one trace a session, or one a prompt (default: {default})"
    parser.add_argument("--traces", choices=TRACES_CHOICES, help=text)


def add_delivery(parser: ArgumentParser) -> None:
    add = parser.add_argument
    text = "how long to retry a temporary failure (default: %(default)s)"
    add("--retry-for", type=amount, default=RETRY_SECONDS, metavar="SECONDS", help=text)
    add("--include-live", action="store_true", help="also send what the live extension traced")
    text = "changed keys, or a changed address, lead to the same place as before"
    add("--same-account", action="store_true", help=text)


def delivery(arguments: Namespace) -> dict[str, Any]:
    """The keywords that `api.upload` and `api.verify` share."""
    names = "to", "destination", "traces", "settle", "retry_for", "include_live", "same_account"
    return {name: getattr(arguments, name) for name in names}


def add_order(parser: ArgumentParser, default: str) -> None:
    text = "cost, tokens, calls, errors, waste, or any key or field; the highest first"
    parser.add_argument("--sort", metavar="FIELD", help=text)
    parser.add_argument(
        "--top", type=int, metavar="N", help=f"only the first N rows (default: {default})"
    )


def add_prices(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prices", metavar="FILE", help="estimate unpriced tokens by LiteLLM's table")
    add("--reprice", action="store_true", help="apply that file to every call that it knows")


def prices(arguments: Namespace) -> dict[str, Any]:
    return {"prices": arguments.prices, "reprice": arguments.reprice}


def add_reading(parser: ArgumentParser) -> None:
    text = "print redacted text also where the output is no terminal"
    parser.add_argument("--with-content", action="store_true", help=text)


def may_print_text(arguments: Namespace) -> bool:
    return bool(arguments.with_content) or is_terminal()


def add_format(parser: ArgumentParser, *formats: str) -> None:
    parser.add_argument(
        "--format", choices=formats, default=formats[0], help=f"default: {formats[0]}"
    )


def options(arguments: Namespace, config: Config | None = None) -> Options:
    return {
        "config": config or Config(),
        "since": arguments.since,
        "until": arguments.until,
        "tz": arguments.tz,
        "agent": arguments.agent,
        "user": arguments.user,
        "where": by_key(arguments.where),
        "people": getattr(arguments, "people", None),
        "scheduler": arguments.scheduler,
        "with_content": getattr(arguments, "with_content", False),
        "watcher": Watcher() if getattr(arguments, "quiet", False) else Console(),
    }
