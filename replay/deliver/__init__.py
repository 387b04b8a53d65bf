"""Takes spans off the machine: to a backend, or into a bundle."""
