"""What an unwatched upload needs around it: a scheduler, saved settings, a log and a check-up."""
