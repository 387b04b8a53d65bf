"""The real command, with its waits for the backend cut short."""

import sys

from replay.cli import main
from replay.deliver.backends.futureagi import FutureAgi

if __name__ == "__main__":
    FutureAgi.storing_seconds = 0.6
    FutureAgi.pace = FutureAgi.pace._replace(seconds=0.25)
    sys.exit(main())
