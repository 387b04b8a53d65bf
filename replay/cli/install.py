from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path

from replay.agents import AGENTS
from replay.cli import console
from replay.config import Config
from replay.errors import ReplayError, UsageError
from replay.recorder.install import Slot, agents_found, install, slot_of
from replay.render.text import name


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--agent", choices=AGENTS, help="default: each agent that is found")
    parser.add_argument("--project", action="store_true", help="for the current folder alone")


def run(args: Namespace) -> int:
    config = Config()
    if not (agents := [args.agent] if args.agent else agents_found(config)):
        raise UsageError("neither Pi nor omp was found. Name one with --agent pi or --agent omp")

    obstacles: list[str] = []

    def put(slot: Slot) -> str:
        install(config, slot)
        if obstacle := slot.obstacle(config):
            obstacles.append(". ".join(obstacle))
        return "installed"

    code = for_each_slot(config, agents, args.project, put)
    console.tell(*obstacles)
    if not code and not obstacles:
        print(f"Sessions that start from now on are recorded in {name(str(config.recordings))}")
    return code


def for_each_slot(
    config: Config, agents: Iterable[str], in_project: bool, change: Callable[[Slot], str]
) -> int:
    code = 0
    for agent in agents:
        slot = slot_of(config, agent, Path.cwd() if in_project else None)
        try:
            print(f"{agent}: {change(slot)} {name(str(slot.path))}")
        except ReplayError as error:
            console.complain(str(error))
            code = error.exit_code
    return code
