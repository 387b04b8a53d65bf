"""Turns entries into events: pure Polars rules, the same for session files and recordings."""
