"""What an unwatched upload needs around it: a schedule, saved settings, and a status."""
