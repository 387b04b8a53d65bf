"""The small JSON files in `REPLAY_HOME` that hold what cannot be worked out again."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from replay.errors import ReplayError
from replay.runtime import disk

State = TypeVar("State")
FORMAT = 1
LOCK_SECONDS = 60


class Saved(Generic[State]):
    """One such file, which any number of runs may change at once.

    Args:
        parse: Makes the state of the file's fields. A missing file has `empty` for those.
        fields: The reverse of `parse`.
        loss: What follows from deleting the file, for someone who finds it damaged.
    """

    def __init__(
        self,
        file: Path,
        *,
        parse: Callable[[Mapping[str, Any]], State],
        fields: Callable[[State], Mapping[str, object]],
        empty: Mapping[str, object],
        loss: str,
    ) -> None:
        self._file, self._parse, self._fields = file, parse, fields
        self._empty, self._loss = empty, loss

    def load(self) -> State:
        try:
            saved = json.loads(self._file.read_bytes())
            if saved["format"] > FORMAT:
                raise ReplayError(f"{self._file} was written by a newer replay. Upgrade this one")
            return self._parse(saved)
        except FileNotFoundError:
            return self._parse(self._empty)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ReplayError(f"{self._file} is damaged. If you delete it, {self._loss}") from None

    def change(self, changed: Callable[[State], State]) -> State:
        """Saves and returns the changed state. If that is the same, it takes no lock."""
        if changed(state := self.load()) == state:
            return state
        folder = disk.private_folder(self._file.parent)
        with disk.locked(self._file.with_suffix(".lock"), LOCK_SECONDS, str(self._file)):
            state = changed(self.load())
            saved = {"format": FORMAT, **self._fields(state)}
            disk.write(self._file, json.dumps(saved, indent=1, default=sorted).encode())
            disk.sync_folder(folder)
        return state
