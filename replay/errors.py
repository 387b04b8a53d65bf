"""Failures that a user can act on. The type decides the exit code."""


class ReplayError(Exception):
    """A failure that needs a person to act."""

    exit_code = 1


class UsageError(ReplayError):
    """Wrong usage or missing configuration. Nothing was sent."""

    exit_code = 2


class TryLater(ReplayError):
    """A temporary failure, so a later run may succeed. Progress is kept."""

    exit_code = 75


class Unreadable(ReplayError):
    """One input cannot be read. The message gives the cause, and the catcher names the file."""


def cause(error: BaseException) -> str:
    """An error's text, without the errno and the path that Python adds."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
