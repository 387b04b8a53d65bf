"""Real Pi and omp, set up to talk to the scripted model and to nothing else."""

import json
import os
import subprocess
from contextlib import contextmanager

from tests.integration.model import PRICES
from tests.integration.tools import NODE, TOOLS, running

BUN = min(TOOLS.glob("omp/node_modules/@oven/*/bin/bun"))
LOCAL_PROVIDERS = (
    "ollama llama.cpp lm-studio litellm vllm charm-hyper siliconflow siliconflow-cn apple"
)


def set_up(agent, home, model):
    """Returns the command and its environment. The project is `home/shop`."""
    (home / "shop").mkdir(exist_ok=True)
    (home / "shop/README.md").write_text("# Shop\n")
    (folder := home / f".{agent}/agent").mkdir(parents=True, exist_ok=True)
    details = {"id": "acme-large", "name": "Acme", "input": ["text"], "cost": PRICES}
    details |= {"reasoning": False, "contextWindow": 128_000, "maxTokens": 4096}
    provider = {
        "baseUrl": model.url,
        "api": "openai-completions",
        "apiKey": "x",
        "models": [details, details | {"id": "acme-small"}],
    }
    command, files = (_pi if agent == "pi" else _omp)({"providers": {"acme": provider}})
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))
    env = {"HOME": str(home), "PATH": f"{NODE.parent}:{os.defpath}"}
    env |= {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"}
    return command, env | {"OTEL_SDK_DISABLED": "true", "AWS_EC2_METADATA_DISABLED": "true"}


def _pi(models):
    settings = {"defaultProvider": "acme", "defaultModel": "acme-large", "cacheWarming": "off"}
    settings["retry"] = {"baseDelayMs": 150}
    command = [NODE, TOOLS / "pi/node_modules/.bin/pi"]
    return command, {"models.json": models, "settings.json": settings}


def _omp(models):
    modules = TOOLS / "omp/node_modules"
    catalog = json.loads((modules / "@oh-my-pi/pi-catalog/src/models.json").read_bytes())
    config = {
        "startup": {"checkUpdate": False, "setupWizard": False},
        "marketplace": {"autoUpdate": "off"},
        "dev": {"autoqa": False},
        "power": {"sleepPrevention": "off"},
        "async": {"enabled": False},
        "modelRoles": dict.fromkeys(("default", "smol", "slow", "tiny", "task"), "acme/acme-large"),
        "disabledProviders": [*catalog, *LOCAL_PROVIDERS.split()],
    }
    command = [BUN, "--no-install", modules / "@oh-my-pi/pi-coding-agent/dist/cli.js"]
    command += ["--model", "acme/acme-large", "--no-lsp"]
    return command, {"models.yml": models, "config.yml": config}


class Agent:
    def __init__(self, name, machine, model, recorded=True):
        self.machine, self.model = machine, model
        self.command, self.env = set_up(name, machine.home, model)
        self.cwd = machine.home / "shop"
        if recorded:
            machine.run("install")

    def ask(self, prompt, *flags):
        done = subprocess.run(
            [*self.command, *flags, "-p", prompt],
            env=self.env,
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr

    @contextmanager
    def rpc(self, prompt):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with running([*self.command, "--mode", "rpc"], self.env, cwd=self.cwd, **pipes) as process:
            tell(process, type="prompt", message=prompt)
            yield process

    def billed(self, model=None):
        return sum(tokens for tokens, asked in self.model.bill if model in (None, asked))

    def uploaded(self, *upload):
        """The recordings alone, and then with the agent's files. Nothing may be held back."""
        machine, backend = self.machine, self.machine.backend
        machine.json("upload", machine.data / "recordings", *upload)
        assert backend.tokens == self.billed() > 0
        machine.json("upload", *upload)
        assert not backend.repeated()
        assert backend.tokens == machine.total()["total_tokens"]
        return machine.total()


def tell(process, **command):
    print(json.dumps(command), file=process.stdin, flush=True)


def wait_for(process, event):
    next(line for line in process.stdout if json.loads(line)["type"] == event)
