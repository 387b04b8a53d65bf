"""The options of an upload, named as on the command line."""

from typing import NamedTuple

SETTLE_MINUTES = 15
RETRY_SECONDS = 600
SET_ASIDE_CHOICES = ("resend", "dismiss")
TRACES_CHOICES = ("session", "prompt")
EXPORT_ENDINGS = {"bundle": ".zip", "otlp-json": ".jsonl", "parquet": ".parquet"}


class UploadOptions(NamedTuple):
    #: Names the ledger in place of the address.
    destination: str | None = None
    #: None is the backend's own default.
    traces: str | None = None
    settle: float = SETTLE_MINUTES
    retry_for: float = RETRY_SECONDS
    include_live: bool = False
    same_account: bool = False
    #: None uses the choice that the ledger remembers.
    read_back: bool | None = None
    resend: bool = False
    set_aside: str | None = None
    dry_run: bool = False
    list_fields: bool = False
