"""LiteLLM's price table: for calls that the agent recorded as free, or for negotiated rates."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from replay.errors import UsageError, cause
from replay.model.tokens import TOKENS

#: The facts that a price is stated for. One-hour writes are among the cache writes too.
PRICED = (*TOKENS, "cache_write_1h_tokens")
_INPUT, _OUTPUT = "input_cost_per_token", "output_cost_per_token"
_READ, _WRITE = "cache_read_input_token_cost", "cache_creation_input_token_cost"
#: The agents' names for providers, and LiteLLM's.
_ALIASES = {
    "github-copilot": "github_copilot",
    "google": "gemini",
    "google-ai-ultra": "gemini",
    "google-vertex": "vertex_ai",
    "qwen-token-plan*": "dashscope",
    "xiaomi*": "xiaomi_mimo",
    "together": "together_ai",
    "fireworks": "fireworks_ai",
    "moonshotai": "moonshot",
    "nvidia": "nvidia_nim",
    "vercel-ai-gateway": "vercel_ai_gateway",
    "cloudflare-workers-ai": "cloudflare",
    "zai*": "zai",
}


class Prices:
    def __init__(self, file: Path, for_all: bool = False) -> None:
        """Reads the file. Unless `for_all`, its prices are only for calls with no recorded cost."""
        self.for_all = for_all
        try:
            table = dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"--prices {file}: {cause(error)}") from None
        known = {name: rates for name, entry in table.items() if (rates := _rates(entry))}
        if not known:
            raise UsageError(f"--prices {file}: no model in it has {_INPUT} and {_OUTPUT}")
        # A subscription's entry says 0, which is no estimate.
        self._exact = {name: rates for name, rates in known.items() if for_all or any(rates)}
        self._loose = {_loosely(name): rates for name, rates in self._exact.items()}

    def rates(self, provider: str | None, *models: str | None) -> list[float] | None:
        """Dollars for each of `PRICED`, by the first of the models that is known."""
        for name in _names(provider or "", [*filter(None, models)]):
            if rates := self._exact.get(name) or self._loose.get(_loosely(name)):
                return rates
        return None


def _names(provider: str, models: list[str]) -> Iterator[str]:
    aliases = [theirs for ours, theirs in _ALIASES.items() if fnmatchcase(provider, ours)]
    for model in models:
        yield from (f"{prefix}/{model}" for prefix in (provider, *aliases))
        yield model


def _loosely(name: str) -> str:
    """A model's name in lower case, with `4.6` as `4-6`."""
    return re.sub(r"(?<=\d)\.(?=\d)", "-", name.lower())


def _rates(entry: Any) -> list[float] | None:
    """One model's rates for `PRICED`, or None if its entry has none.

    A missing cache rate is the input rate. The last is what an hour's write costs on top.
    """

    def rate(name: str, default: float | None = None) -> float | None:
        stated = entry.get(name) if isinstance(entry, dict) else None
        return float(stated) if isinstance(stated, int | float) and 0 <= stated < 1e3 else default

    fresh, output = rate(_INPUT), rate(_OUTPUT)
    if fresh is None or output is None:
        return None
    read, write = (rate(name, fresh) or 0.0 for name in (_READ, _WRITE))
    return [fresh, read, write, output, (rate(f"{_WRITE}_above_1hr") or write) - write]
