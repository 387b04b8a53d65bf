"""Whose content a run may keep and send."""

import hashlib
from collections.abc import Callable

from replay.config import Config


class ContentPolicy:
    def __init__(self, config: Config, with_content: bool) -> None:
        # The variable alone never opens session files: left in a shell, it would ship old history.
        recordings = ("recording",) if config.flag("FI_CAPTURE_CONTENT") else ()
        self.forms = ("session", "recording", "bundle") if with_content else recordings
        #: Changes with the user's patterns, and then sources are read again.
        self.signature = hashlib.sha256(repr(config.redact).encode()).hexdigest()[:16]
        self.gate: Callable[[str], str] | None = None
        if self.forms:
            from replay.privacy import Gate

            self.gate = Gate(config.redact, config.keys)

    def allows(self, form: str | None) -> bool:
        return form in self.forms
