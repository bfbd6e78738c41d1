"""Utilities for files, locks, processes, logging and dependencies."""
