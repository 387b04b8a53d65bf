"""Spans as OTLP: their attributes, and the two encodings."""
