"""The real command, with its waits for the backend cut short."""

import sys

from replay.cli import main
from replay.deliver import pacing, readback

if __name__ == "__main__":
    readback.STORING_SECONDS = readback.PATIENCE_SECONDS = 0.6
    pacing.WINDOW_SECONDS = 0.25
    sys.exit(main())
