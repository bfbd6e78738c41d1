"""Optimizations that apply only to a CPU."""
