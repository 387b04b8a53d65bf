"""Rebuilds spans from events: pure functions, with no I/O, clock or randomness."""
