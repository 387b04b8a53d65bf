"""A backend's reply, and the ways a request fails. The type says what may have been stored."""

from typing import NamedTuple

from replay.errors import ReplayError, TryLater

PROTOBUF, JSON = "application/x-protobuf", "application/json"
#: The log of runs keeps only text, and is searched for this.
KEYS_REFUSED = "the keys were refused"


class Reply(NamedTuple):
    status: int
    content_type: str
    body: bytes
    retry_after: float | None

    @property
    def is_web_page(self) -> bool:
        return "html" in self.content_type or self.body[:256].lstrip().startswith(b"<")

    @property
    def is_passing_failure(self) -> bool:
        return self.status in (408, 429) or (self.status >= 500 and self.status != 501)


class Busy(TryLater):
    """Nothing was stored, and the same request may succeed soon."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after or 0


class Refused(ReplayError):
    """Nothing was stored, because of one span or of the request as a whole."""


class TooLarge(Refused):
    """Nothing was stored, and a smaller request may succeed."""


class Denied(ReplayError):
    """Nothing was stored, and no request can succeed until a person acts."""


class BadKeys(Denied):
    pass


class InDoubt(TryLater):
    """It may or may not have been stored. If `lasting`, the next request would fare no better."""

    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting
