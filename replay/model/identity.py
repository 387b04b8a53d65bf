"""Session keys and trace ids. They are stored data: nothing here may change its result."""

import hashlib
import re

UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
#: An id that no person chose.
OPAQUE_ID = rf"^(?:{UUID.pattern}|[0-9a-f]{{16,32}})$"
#: A usage entry may repeat a session that it does not name, if that ran this shortly before it.
JUST_BEFORE_MS = 15 * 60_000


def session_key(session_id: str, cwd: str | None) -> str:
    """The key that identifies a session: its UUID, or else its id and working directory.

    A chosen id such as `nightly` is unique only within its working directory.
    """
    return session_id if UUID.fullmatch(session_id) else f"{session_id}\n{cwd or ''}"


def trace_id(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]
