"""The extension that records raw events, its installer, and sealing."""
