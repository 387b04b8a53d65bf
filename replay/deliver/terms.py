"""How to upload. The names are the command line's."""

from typing import NamedTuple

BACKENDS = ("futureagi", "otlp")
SETTLE_MINUTES = 15
RETRY_SECONDS = 600


class Terms(NamedTuple):
    settle: float
    retry_for: float
    include_live: bool
    same_account: bool
    resend: bool = False
    dry_run: bool = False
    list_fields: bool = False
