"""What a run may keep of the files that it reads."""

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from replay.config import Config
from replay.model.versions import REDACTION_RULES
from replay.privacy.forgotten import Forgotten

if TYPE_CHECKING:
    from replay.privacy.gate import Gate

#: Lets content through the privacy gate. Without one, no content is kept.
Keep = Callable[[str], str] | None
_EVERY_FORM = ("session", "recording", "bundle")


class ContentPolicy:
    """Decides which files and sessions keep their content, and holds the gate that redacts it.

    Files of the given `forms` keep theirs, and by default none does.
    """

    def __init__(self, config: Config, forms: tuple[str, ...] = ()) -> None:
        self.forms = forms
        rules = REDACTION_RULES, config.redact, config.exclude
        #: A hash of the rules. Content kept under another is dropped, and its source read again.
        self.signature = hashlib.sha256(repr(rules).encode()).hexdigest()[:16]
        self.forgotten = Forgotten.load(config.home)
        #: Whether each session is excluded, by its trace id. None if nothing can be.
        self.excluded: Mapping[str, bool] | None = None
        self.gate: Keep = _gate(config) if self.forms else None

    @classmethod
    def for_sending(cls, config: Config, *, with_content: bool) -> "ContentPolicy":
        """The policy of a run by which spans leave.

        The variable alone never opens session files: left in a shell, it would ship old history.
        """
        if with_content:
            return cls(config, _EVERY_FORM)
        return cls(config, ("recording",) if config.flag("FI_CAPTURE_CONTENT") else ())

    @classmethod
    def for_showing(cls, config: Config) -> "ContentPolicy":
        """The policy for text that a person is to read, and that is not stored."""
        policy = cls(config, _EVERY_FORM)
        policy.gate = _gate(config).with_end
        return policy

    def allows(self, form: str | None) -> bool:
        return form in self.forms

    def keep(self, form: str, trace_id: str) -> Keep:
        """The gate for a session's content, or None if its content may not be kept.

        A session that has turned up since `excluded` was worked out waits for the next run.
        """
        is_cleared = self.excluded is None or self.excluded.get(trace_id) is False
        return self.gate if self.allows(form) and is_cleared else None


def _gate(config: Config) -> "Gate":
    from replay.privacy.gate import Gate

    return Gate.of(config)
