"""Whose a session is, and what it was for: its user, repository and labels."""
