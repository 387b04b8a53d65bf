"""LiteLLM's price table, for calls that the agent recorded as free."""

import json
from pathlib import Path
from typing import Any

from replay.errors import UsageError, cause

#: In the order of `TOKENS`. A missing cache rate is the input rate.
_RATES = (
    "input_cost_per_token",
    "cache_read_input_token_cost",
    "cache_creation_input_token_cost",
    "output_cost_per_token",
)


class Prices:
    def __init__(self, file: Path) -> None:
        try:
            self._table: dict[str, Any] = json.loads(file.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"--prices {file}: {cause(error)}") from None
        if not isinstance(self._table, dict) or not any(map(_rates, self._table.values())):
            raise UsageError(f"--prices {file}: no model in it has {_RATES[0]} and {_RATES[3]}")

    def rates(self, provider: str | None, model: str | None) -> list[float] | None:
        """Dollars for each kind of token. Only an exact name counts."""
        return _rates(self._table.get(f"{provider}/{model}")) or _rates(
            self._table.get(model or "")
        )


def _rates(entry: Any) -> list[float] | None:
    if not isinstance(entry, dict):
        return None
    rates = [entry.get(name) for name in _RATES]
    rates[1:3] = [rates[0] if rate is None else rate for rate in rates[1:3]]
    valid = [float(rate) for rate in rates if isinstance(rate, int | float) and 0 <= rate < 1e3]
    return valid if len(valid) == len(rates) else None
