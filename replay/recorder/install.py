"""Puts the recorder where an agent loads it, and takes it away again."""

import hashlib
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from replay.agents import AGENTS
from replay.agents.folders import agent_folders, pi_trusts
from replay.config import Config
from replay.errors import ReplayError
from replay.model.error_kinds import ERROR_KINDS
from replay.runtime import disk

FILE_NAME = "replay-recorder.ts"
_SIGNATURE = b"// Installed by replay."
_SETTINGS = re.compile(r'(const SETTINGS: Settings = JSON\.parse\()(".*")(\);)')
_TEMPLATE = Path(__file__).with_name("recorder.ts")


class Slot(NamedTuple):
    """The path at which one agent loads the recorder, for one project or for all."""

    agent: str
    path: Path
    #: None for the place that serves every project.
    project: Path | None

    @property
    def is_taken(self) -> bool:
        return self.path.exists() or self.path.is_symlink()

    @property
    def is_ours(self) -> bool:
        return self.path.is_file() and _SIGNATURE in self.path.read_bytes()[:64]

    def obstacle(self, config: Config) -> tuple[str, str] | None:
        """Why the agent would not load the recorder from here, and what to do about it."""
        if (
            self.project
            and AGENTS[self.agent].asks_for_trust
            and not pi_trusts(config, self.project)
        ):
            return (
                f"Pi will not load {self.path}, as it does not trust this project",
                "Run /trust in Pi here, start Pi with --approve, or install without --project",
            )
        return None

    def settings(self) -> dict[str, Any]:
        found = _SETTINGS.search(self.path.read_text(encoding="utf-8"))
        return dict(json.loads(json.loads(found[2]))) if found else {}

    @property
    def is_current(self) -> bool:
        texts = (file.read_text(encoding="utf-8") for file in (self.path, _TEMPLATE))
        return len({_SETTINGS.sub("", text) for text in texts}) == 1


def agents_found(config: Config) -> list[str]:
    return [
        agent
        for agent in AGENTS
        if config.program(agent) or any(folder.is_dir() for folder in agent_folders(config, agent))
    ]


def slot_of(config: Config, agent: str, project: Path | None) -> Slot:
    profile = AGENTS[agent]
    folder = project / profile.project_folder if project else agent_folders(config, agent)[0]
    return Slot(agent, folder / profile.recorder_folder / FILE_NAME, project)


def failure_notes(config: Config) -> list[Path]:
    """The two files in which the recorder may note a failure.

    The second is used when REPLAY_HOME is full or cannot be written.
    """
    name = hashlib.sha256(bytes(config.home)).hexdigest()[:12]
    elsewhere = config.temporary_folder / f"replay-recorder-{name}.json"
    return [config.home / "recorder-failure.json", elsewhere]


def install(config: Config, slot: Slot) -> None:
    from replay.sources import details

    _require_ours(slot)
    settings = {
        "agent": slot.agent,
        "python": sys.executable,
        "home": str(config.home),
        "failureNotes": [str(note) for note in failure_notes(config)],
        "errorKinds": ERROR_KINDS,
        "details": {
            "agentKey": details.AGENT_KEY,
            "fileKey": details.FILE_KEY,
            "maxDepth": details.MAX_DEPTH,
            "plainTools": sorted(details.PLAIN_TOOLS),
        },
        "intentArguments": {name: agent.intent_argument for name, agent in AGENTS.items()},
    }
    literal = json.dumps(json.dumps(settings))
    source = _SETTINGS.sub(lambda m: m[1] + literal + m[3], _TEMPLATE.read_text(encoding="utf-8"))
    disk.private_folder(config.recordings)
    slot.path.parent.mkdir(parents=True, exist_ok=True)
    disk.write(slot.path, source.encode())
    for note in failure_notes(config):
        note.unlink(missing_ok=True)


def uninstall(slot: Slot) -> bool:
    """Removes the recorder from the slot. Returns False if it was not there."""
    _require_ours(slot)
    was_there = slot.is_taken
    slot.path.unlink(missing_ok=True)
    return was_there


def _require_ours(slot: Slot) -> None:
    if slot.is_taken and not slot.is_ours:
        raise ReplayError(f"{slot.path} is not replay's file, and was left alone")
