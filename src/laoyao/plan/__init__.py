"""Estimates of a run's cost and memory, and the choice of its `auto` settings. Nothing here imports torch."""
