"""Pi and Oh My Pi sessions as OTLP traces. Python callers start at `replay.api`."""

__version__ = "0.4.0"
