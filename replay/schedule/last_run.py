"""A note of how the latest upload ended."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Any

from replay.config import Config
from replay.runtime import disk

FORMAT = 1
_NAME = "last-upload.json"


def save(config: Config, exit_code: int, sent: int, problems: list[str]) -> None:
    time = datetime.now().astimezone().isoformat(" ", "seconds")
    note = {"format": FORMAT, "time": time, "exit_code": exit_code, "sent": sent}
    with suppress(OSError):  # the upload's own outcome matters more
        file = disk.private_folder(config.home) / _NAME
        disk.write(file, json.dumps(note | {"problems": problems[:20]}).encode())


def load(config: Config) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return dict(json.loads((config.home / _NAME).read_bytes()))
    return None
