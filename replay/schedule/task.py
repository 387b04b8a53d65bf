"""What a nightly job does: an upload or an export, with its PATHs and flags."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from replay.teams.attribution import by_key


class Task(NamedTuple):
    """The fields are named as the flags are. With an `output` it is an export."""

    paths: Sequence[str] = ()
    to: str | None = None
    since: str | None = None
    agent: str | None = None
    user: str | None = None
    output: str | None = None
    destination: str | None = None
    traces: str | None = None
    #: Each as `KEY=VALUE`.
    where: Sequence[str] = ()
    with_content: bool = False

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Task":
        """The reverse of `words`. Flags that were added to a scheduler's entry are passed over."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("paths", nargs="*")
        for flag in ("to", *_TEXTS):
            parser.add_argument(f"--{flag}")
        parser.add_argument("--where", action="append", default=[])
        parser.add_argument("--with-content", action="store_true")
        return cls(**vars(parser.parse_known_intermixed_args(words[1:])[0]))

    def words(self) -> list[str]:
        """The command line, after `replay`."""
        words = ["export" if self.output else "upload", *self.paths]
        words += ["--to", self.to] if self.to else []
        words += [f"--{flag}={value}" for flag in _TEXTS if (value := getattr(self, flag))]
        words += [f"--where={pair}" for pair in self.where]
        return words + ["--with-content"] * self.with_content

    @property
    def filters(self) -> dict[str, list[str]]:
        return by_key(self.where)


_TEXTS = ("since", "agent", "user", "output", "destination", "traces")
