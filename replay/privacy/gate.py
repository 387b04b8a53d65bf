"""The one gate for text: it redacts secrets, and then truncates."""

import hashlib
from collections.abc import Sequence

import re2

from replay.config import Config
from replay.errors import UsageError
from replay.privacy import secrets
from replay.privacy.patterns import compiled

MAX_CHARACTERS = 4096
#: Secrets are looked for this far past the cut, so that one which straddles it is seen whole.
LOOK_AHEAD = 2048
END_CHARACTERS = 2048
REDACTED, CUT = b"[REDACTED]", "\n[…]\n"


class Gate:
    """Redacts secrets, the user's keys, and matches of the user's patterns.

    It is safe to send to a worker: it knows the keys only by their first letters and a hash.
    """

    def __init__(self, patterns: Sequence[str] = (), keys: Sequence[str] = ()) -> None:
        self.patterns = tuple(patterns)
        self._keys = [
            (key[:3], len(key), hashlib.sha256(key).digest())
            for key in map(str.encode, keys)
            if len(key) >= 8
        ]
        for pattern in self.patterns:
            try:
                compiled(pattern)
            except re2.error:
                raise UsageError(
                    f"redact: {pattern!r} is not a regular expression in RE2 syntax"
                ) from None

    @classmethod
    def of(cls, config: Config) -> "Gate":
        """The gate with this user's patterns and keys."""
        return cls(config.redact, config.keys)

    @property
    def key_prefixes(self) -> list[bytes]:
        """A text that has none of these has none of the user's keys."""
        return [prefix for prefix, _, _ in self._keys]

    def __call__(self, text: str) -> str:
        """Redacts content, and truncates it to `MAX_CHARACTERS`."""
        return _start_of(self._without_the_users(text) if self.patterns or self._keys else text)

    def with_end(self, text: str) -> str:
        """As calling the gate, but a text that is cut keeps its end too, after a mark.

        This is for a person to read: a failing command gives its reason last.
        """
        if len(text) <= MAX_CHARACTERS:
            return self(text)
        whole = self._without_the_users(text)
        seen = whole[-MAX_CHARACTERS - 4 * LOOK_AHEAD :]
        redacted = _without_secrets(seen)
        if len(seen) < len(whole):
            redacted = redacted[LOOK_AHEAD:]  # it may begin inside a secret
        elif len(redacted) <= MAX_CHARACTERS + END_CHARACTERS:
            return redacted
        return _start_of(whole) + CUT + redacted[-END_CHARACTERS:]

    def name(self, text: str) -> str:
        """Redacts a name or id: only the user's keys and patterns, and secrets of known shape.

        Ids look random by nature, so a random look does not count here.
        """
        data = self._without_the_users(text).encode()
        return _without(data, secrets.of_known_shape(data))

    def _without_the_users(self, text: str) -> str:
        data = text.encode(errors="replace")
        for prefix, length, digest in self._keys:
            at = -1
            while (at := data.find(prefix, at + 1)) >= 0:
                if hashlib.sha256(found := data[at : at + length]).digest() == digest:
                    data = data.replace(found, REDACTED)
                    break
        for pattern in self.patterns:
            data = compiled(pattern).sub(lambda hit: REDACTED if hit.group() else b"", data)
        return data.decode(errors="ignore")


def _start_of(text: str) -> str:
    """The first `MAX_CHARACTERS` that are left of a text once its secrets are redacted.

    Redacting shortens the text, which must not bring an end that was not scanned into view.
    """
    seen = text[: MAX_CHARACTERS + 2 * LOOK_AHEAD]
    redacted = _without_secrets(seen)
    return (redacted if len(seen) == len(text) else redacted[:-LOOK_AHEAD])[:MAX_CHARACTERS]


def _without_secrets(text: str) -> str:
    data = text.encode(errors="replace")
    found = secrets.in_text(data)
    return _without(data, found) if found or not text.isascii() else text


def _without(data: bytes, found: list[secrets.Span]) -> str:
    """Replaces the found ranges with `[REDACTED]`. Those that overlap or touch become one mark."""
    pieces, kept_from = [], -1
    for start, end in sorted(found):
        if start > kept_from:
            pieces += [data[max(kept_from, 0) : start], REDACTED]
        kept_from = max(kept_from, end)
    return b"".join([*pieces, data[max(kept_from, 0) :]]).decode(errors="ignore")
