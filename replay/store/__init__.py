"""Keeps normalized events in Parquet, and reads a source again only when it changes."""
