"""Finds session files, recordings and bundles, and normalizes them into events."""
