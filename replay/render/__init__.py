"""Results as text, CSV and HTML. Names come from sessions, and stay text in each."""
