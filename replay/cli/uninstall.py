from argparse import Namespace

from replay.agents import AGENTS
from replay.cli import console
from replay.cli.install import add_arguments, for_each_slot
from replay.config import Config
from replay.recorder.install import uninstall
from replay.schedule.nightly import settings_files

__all__ = ["add_arguments", "run"]


def run(args: Namespace) -> int:
    agents = [args.agent] if args.agent else AGENTS
    config = Config()
    code = for_each_slot(
        config, agents, args.project, lambda slot: "removed" if uninstall(slot) else "nothing at"
    )
    if saved := [*map(str, settings_files(config))]:
        console.tell(
            f"A nightly job may still upload, and its keys are in {' and '.join(saved)}."
            " `replay schedule --remove` takes both away."
        )
    if any(config.recordings.glob("[!.]*")):
        console.tell(f"Recordings remain in {config.recordings}. `replay forget` erases them.")
    return code
