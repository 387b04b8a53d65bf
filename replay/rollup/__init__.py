"""Usage and error tables, summed from spans."""
