"""What may leave or be kept: redaction, names, excluded folders and forgotten sessions."""
