"""Tries a destination's address and keys without sending a span."""

import threading
from contextlib import suppress

from replay.config import Config
from replay.deliver.backends.base import Backend
from replay.deliver.destination import Destination
from replay.deliver.http import patiently
from replay.deliver.options import UploadOptions
from replay.deliver.replies import JSON, InDoubt, Refused
from replay.errors import ReplayError, TryLater
from replay.otlp.encoder import Encoder
from replay.runtime.watcher import Watcher

RETRY_SECONDS = 3


def probe(config: Config, backend: Backend, name: str | None, watcher: Watcher) -> str | None:
    """Checks that an upload could work, and raises if not.

    Returns the question that an upload would stop at, if any.
    """
    options = UploadOptions(name, retry_for=RETRY_SECONDS)
    with Destination(config, backend, options, watcher) as destination:
        is_found = destination.knows_project and destination.reader.find_project()
        if is_found or not backend.sends_by_project_id:
            body = Encoder(backend.resource, {}, as_json=backend.content_type == JSON).empty_body()

            def attempt() -> None:
                with suppress(Refused):  # some call an empty request invalid, once they know us
                    backend.judge(destination.client.post(body), is_read_back=False)

            try:
                patiently(attempt, RETRY_SECONDS, Watcher(), threading.Event())
            except ReplayError as error:
                lasts = error.lasting if isinstance(error, InDoubt) else error.exit_code == 1
                raise (ReplayError if lasts else TryLater)(f"{backend.address}: {error}") from None
        return destination.question()
