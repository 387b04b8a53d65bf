"""Finds session files, recordings and bundles, and pulls their entries into columns."""
