"""A new user's machine, whose only destination is the test's own backend."""

import json
import os
import subprocess
import sys
from pathlib import Path

from replay import api
from tests.support import warm

ROOT = Path(__file__).parents[2]
SCENARIOS = ROOT / "tests/scenarios"
CASES = ROOT / "tests/cases"
SAMPLES = ROOT / "sample_sessions"
COMMAND = [str(Path(sys.executable).with_name("replay"))]
HURRIED = [sys.executable, "-P", str(Path(__file__).with_name("hurried.py"))]


def scenario(name):
    return sources_in(SCENARIOS / name)[0]


def sources_in(folder):
    return [path for path in (folder / "archive", folder / "sessions") if path.exists()]


class Machine:
    #: Whether `run` forks the command, in place of starting the installed program.
    is_warm = False

    def __init__(self, home, backend):
        self.home, self.backend, self.command = home, backend, COMMAND
        self.data = home / "replay"
        self.sessions = home / ".pi/agent/sessions"
        (home / "tmp").mkdir(parents=True)
        self.env = {
            "PATH": os.defpath,
            "HOME": str(home),
            "TMPDIR": str(home / "tmp"),
            "TZ": "UTC",
            "REPLAY_HOME": str(self.data),
            "FI_API_KEY": backend.keys[0],
            "FI_SECRET_KEY": backend.keys[1],
            "FI_PROJECT_NAME": "test",
            "FI_OTLP_ENDPOINT": f"{backend.url}/tracer/v1/traces",
        }

    def reading_back(self):
        """The project is there already, as for all but a first upload."""
        self.env["FI_BASE_URL"], self.command = self.backend.url, HURRIED
        self.backend.project_id(self.env["FI_PROJECT_NAME"])
        return self

    def by_way_of(self, link):
        for variable in self.env.keys() & {"FI_BASE_URL", "FI_OTLP_ENDPOINT"}:
            self.env[variable] = self.env[variable].replace(self.backend.url, link.url)
        return self

    def start(self, *args, cwd=None, **env):
        return subprocess.Popen(
            [*self.command, *map(str, args)],
            env=self._env_with(env),
            cwd=cwd or self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *args, code=0, cwd=None, **env):
        words, env, cwd = [*map(str, args)], self._env_with(env), cwd or self.home
        if self.is_warm and self.command in (COMMAND, HURRIED) and "PYTHONPATH" not in env:
            done = warm.run(words, env, cwd, is_hurried=self.command == HURRIED, timeout=180)
        else:
            streams = {"capture_output": True, "text": True}
            done = subprocess.run([*self.command, *words], env=env, cwd=cwd, timeout=180, **streams)
        assert "Traceback" not in done.stderr, done.stderr
        assert code in (None, done.returncode), (
            f"exit {done.returncode}: {done.stdout}{done.stderr}"
        )
        return done

    def _env_with(self, changes):
        return {
            name: str(value) for name, value in (self.env | changes).items() if value is not None
        }

    def json(self, *args, **more):
        return json.loads(self.run(*args, "--format", "json", **more).stdout)

    def total(self, *args, **more):
        return self.json("report", *args, **more)["total"]

    def upload(self, *args, **more):
        return self.json("upload", *args, "--settle", "0", **more)

    def configure(self, text):
        self.data.mkdir(exist_ok=True)
        (self.data / "config.toml").write_text(text)

    @property
    def config(self):
        return api.Config(self.env)

    def send(self, *paths, settle=0, **options):
        """An upload through the Python API, for tests that make many."""
        account = api.upload(*paths, settle=settle, config=self.config, **options)
        assert account.exit_code == 0, account.all_problems
        return account
