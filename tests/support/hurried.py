"""The real command, with its waits for the backend cut short."""

import sys

from replay.cli import main
from replay.deliver.backends.base import Backend
from replay.deliver.backends.futureagi import FutureAgi
from replay.deliver.backends.langfuse import Langfuse


def hurry():
    Backend.storing_seconds = 6
    FutureAgi.storing_seconds = Langfuse.storing_seconds = 0.6
    FutureAgi.pace = FutureAgi.pace._replace(seconds=0.25)


if __name__ == "__main__":
    hurry()
    sys.exit(main())
