"""What an unwatched upload needs around it: a scheduler, saved settings, and a last word."""
