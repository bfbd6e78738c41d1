"""A run directory and the records in it."""
