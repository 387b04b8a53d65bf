from argparse import Namespace

from replay.agents import AGENTS
from replay.cli.install import add_arguments, for_each_slot
from replay.config import Config
from replay.recorder.install import uninstall

__all__ = ["add_arguments", "run"]


def run(args: Namespace) -> int:
    agents = [args.agent] if args.agent else AGENTS
    return for_each_slot(
        Config(), agents, args.project, lambda slot: "removed" if uninstall(slot) else "nothing at"
    )
