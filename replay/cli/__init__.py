"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module

from replay import __version__

INTERRUPTED = "interrupted. The next run goes on from here"
#: Polars' allocator keeps freed pages for the next batch, but not those of a huge session.
POLARS_MEMORY = "dirty_decay_ms:3000,muzzy_decay_ms:0,oversize_threshold:2097152"
COMMANDS = {
    "upload": "Send the spans that the destination lacks",
    "report": "Sum up usage, cost, errors and waste",
    "list": "List sessions, or search them",
    "show": "Replay one session",
    "export": "Write a bundle to carry across an air gap",
    "inspect": "Check bundles, and list what they hold and who sent them",
    "forget": "Erase content, or whole sessions, from what replay keeps",
    "verify": "Ask the backend what it has stored",
    "install": "Install the recorder extension",
    "uninstall": "Remove the recorder extension",
    "status": "Tell what is set up, what is pending and what is wrong",
    "schedule": "Print, install or run the nightly job",
    "demo": "Upload the sample sessions into a built-in receiver",
}


def parser_for(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"replay {command}", description=f"{COMMANDS[command]}.")
    import_module(f"replay.cli.{command}").add_arguments(parser)
    return parser


def main() -> int:
    """Runs a command, and returns its exit code.

    Only the chosen command is imported, which keeps start-up short.
    """
    width = max(map(len, COMMANDS))
    listing = [f"  {name:<{width}}  {summary}" for name, summary in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        "replay",
        description="Turn Pi and Oh My Pi sessions into OTLP traces and usage reports, offline.",
        epilog="\n".join(["commands:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"replay {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each takes --help")
    if len(sys.argv) == 1:
        parser.print_help(sys.stderr)
        return 2
    command = parser.parse_args(sys.argv[1:2]).command
    code = _run(command, parser_for(command).parse_intermixed_args(sys.argv[2:]))
    gc.freeze()  # spares the collections that Python makes as it exits
    return code


def _end_gently_on_signals() -> None:
    """Sets up Ctrl-C, SIGTERM and SIGHUP to end the run in two steps.

    The first lets requests under way get their replies. The second ends the run as a kill does.
    Raising again would break into the clearing up. A hang-up may come twice, and mean it once.
    """
    import signal

    def at_once(*_: object) -> None:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), f"replay: {INTERRUPTED}\n".encode())
        os._exit(130)

    def gently(*_: object) -> None:
        for number in heeded:
            signal.signal(number, signal.SIG_IGN if number.name == "SIGHUP" else at_once)
        raise KeyboardInterrupt

    ending = (n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP"))
    heeded = [number for number in ending if signal.getsignal(number) != signal.SIG_IGN]  # nohup
    for number in heeded:
        signal.signal(number, gently)


def _tell_of_a_dead_job() -> None:
    from replay.cli import console
    from replay.config import Config
    from replay.errors import ReplayError
    from replay.schedule.nightly import alarm

    with suppress(ReplayError):  # the command itself will name a faulty file, or has no use for it
        if line := alarm(Config()):
            console.complain(line)


def _run(command: str, arguments: argparse.Namespace) -> int:
    import signal
    import sqlite3

    from replay.cli import console
    from replay.errors import ReplayError, cause

    console.set_up()
    gc.set_threshold(100_000)  # we make few cycles, and the default looks for them all the time
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own pool hoards 100 MB
    os.environ.setdefault("_RJEM_MALLOC_CONF", POLARS_MEMORY)
    _end_gently_on_signals()
    try:
        if sys.stderr.isatty() and command not in ("status", "schedule"):
            _tell_of_a_dead_job()
        code = int(import_module(f"replay.cli.{command}").run(arguments))
        sys.stdout.flush()
        return code
    except ReplayError as error:
        console.complain(*str(error).split("\n"))
        return error.exit_code
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        console.complain(f"{error.filename}: {cause(error)}" if error.filename else cause(error))
        return 1
    except sqlite3.OperationalError as error:
        console.complain(f"the store in REPLAY_HOME cannot be used: {error}")
        return 1
    except KeyboardInterrupt:
        console.complain(INTERRUPTED)
        return 130
