"""Has a release write the homes that later ones must open.

    python -m tests.released.write CHECKOUT_OF_THE_RELEASE tests/released/format-N plain ...

It works in /home/dev, which must not exist, so that no path of a real machine gets in.
"""

import json
import shutil
import sys
from pathlib import Path

from tests.integration.test_recorder import events_of, play, without_python
from tests.integration.tools import recordings
from tests.support.backend import Backend, hang_up, stored_then
from tests.support.machine import CASES, COMMAND, SCENARIOS, Machine
from tests.support.sessions import DAY, HOUR, START, Session, write_many

HOME = Path("/home/dev")
SEEN = ("trace", "id", "parent", "name", "start")


class User(Machine):
    def __init__(self, release):
        super().__init__(HOME, Backend())
        self.reading_back().command = COMMAND
        self.env["PYTHONPATH"] = str(release)
        self.received = {}

    def copy_in(self, folder):
        agent = json.loads((folder / "expected.json").read_text()).get("agent", "pi")
        target = HOME / f".{agent}/agent/sessions"
        shutil.copytree(folder / "sessions", target, dirs_exist_ok=True)
        for journal in target.glob("*.journal"):
            (self.data / "recordings").mkdir(mode=0o700, parents=True, exist_ok=True)
            journal.rename(self.data / "recordings" / f"{folder.name}-{journal.name}")

    def record(self, name, change=lambda recorder: None):
        self.run("install", "--agent", "pi")
        change(recorder := HOME / ".pi/agent/extensions/replay-recorder.ts")
        play(recorder, events_of(name), self.env | {"FI_CAPTURE_CONTENT": "1"})
        recorder.unlink()

    def upload_to(self, destination, *args, **more):
        """Each destination has a ledger of its own, and begins with an empty backend."""
        if destination not in self.received:
            self.backend.lose(lambda span: True)
        self.upload(*args, "--destination", destination, **more)
        self.received[destination] = [
            {key: span[key] for key in SEEN}
            | {"tokens": span["attributes"].get("gen_ai.usage.total_tokens", 0)}
            for span in self.backend.spans
        ]

    def save(self, folder, total):
        for scratch in (HOME / "tmp", *self.data.glob("store/paths-*")):
            shutil.rmtree(scratch)
        shutil.copytree(HOME, folder, ignore=shutil.ignore_patterns("*.lock", "*-failure.json"))
        for saved in folder.glob("replay/nightly*.json"):
            saved.write_text(saved.read_text().replace(sys.executable, f"{HOME}/.venv/bin/python"))
        facts = {"total": total, "backend": self.backend.url, "received": self.received}
        (folder / "facts.json").write_text(json.dumps(facts, separators=(",", ":")) + "\n")


def plain(user, folder):
    """Sessions that no rule is known to miscount."""
    for name in ("pi/fork", "pi/content", "omp/basic"):
        user.copy_in(SCENARIOS / name)
    user.record("pi/content")
    user.record("pi/nested-tools")
    recordings(user, 2)
    deleted = Session(1).user("a deleted question").reply(700).write(user.sessions)
    user.upload_to("team", "--with-content")
    deleted.unlink()
    user.run("schedule", "--kind", "cron", "--destination", "team")

    Session(2, START + DAY).prompt(20).write(user.sessions)
    Session(3, START + 2 * DAY).prompt(300).write(user.sessions)
    user.backend.fail_next(stored_then(hang_up), hang_up)
    user.upload_to("team", "--with-content", "--retry-for", "0", code=75)
    user.run("export", "--settle", "0", "--with-content", "-o", HOME / "bundle.zip")
    user.total()

    user.record("pi/compaction", without_python)
    shutil.copytree(user.data, kept := HOME / "tmp/kept")
    total = user.total()  # which seals the journal
    shutil.rmtree(user.data)
    kept.rename(user.data)
    user.save(folder, total)


def miscounted(user, folder):
    """Sessions that format 1's rules count wrongly."""
    for name in (
        *("pi-subagents-foreground", "official-subagent-example", "omp-claude-import"),
        *("omp-pause-turn", "omp-remote-compaction-usage", "recording-misses-corrected-cost"),
    ):
        user.copy_in(CASES / name)
    with_cache = {"input": 1000, "output": 10, "cacheRead": 800, "totalTokens": 1010}
    gemini = Session(1).user().reply(usage=with_cache)
    exported = gemini.fork(2).wait(HOUR).user().reply(7)
    del exported.entries[0]["parentSession"]
    in_seconds = Session(3, START + DAY).user().reply(30, timestamp=(START + DAY) // 1000 + 2)
    total_only = Session(4, START + 2 * DAY).user().reply(usage={"totalTokens": 500})
    mirrored = Session(5, START + 3 * DAY).user().reply(50)
    mirrored.reply(0, provider="openclaw", model="delivery-mirror")
    twins = [Session(n, START + 4 * DAY).user().reply(60, responseId=f"resp_{n}") for n in (6, 7)]
    for session in (gemini, in_seconds, total_only, mirrored, *twins):
        session.write(user.sessions)
    [parent] = user.sessions.glob("*/*-c236-*.jsonl")
    user.upload_to("some", parent, exported.write(user.sessions))
    user.upload_to("all")
    user.run("export", "--settle", "0", "-o", HOME / "bundle.zip")
    user.save(folder, user.total())


def leaky(user, folder):
    """Formats 1 and 2 kept, and let out, free text where a name belongs."""
    Session(1).user().reply(5, ["bash PRIVATE-command"], model="/PRIVATE/small.gguf").write(
        user.sessions
    )
    fork = Session(2, START + DAY).prompt(20).fork(3).prompt(300)
    fork.entries[0]["parentSession"] = "/home/dev/PRIVATE-plan.jsonl"
    fork.write(user.sessions)
    Session(4, START + 2 * DAY, id="nightly").prompt(4000).write(user.sessions)
    user.run("export", "--settle", "0", "-o", HOME / "bundle.zip")
    user.save(folder, user.total())


def second_project(user, folder):
    """Formats 1 and 2 took the traces of `trial` for those of `prod`, which stayed empty."""
    write_many(user.sessions, 2)
    user.upload("--destination", "trial", FI_PROJECT_NAME="trial")
    assert user.upload("--destination", "prod", FI_PROJECT_NAME="prod")["sent"] == 0
    total = user.total()
    for unneeded in user.data.glob("ledgers/trial-*"):
        unneeded.unlink()
    shutil.rmtree(user.data / "store")
    user.save(folder, total)


if __name__ == "__main__":
    for write in (globals()[name] for name in sys.argv[3:]):
        assert not HOME.exists()
        try:
            write(User(Path(sys.argv[1]).resolve()), Path(sys.argv[2], write.__name__))
        finally:
            shutil.rmtree(HOME)
