"""Set operations on sorted arrays of 64-bit hashes, for which `np.unique` and `np.isin` are several times slower."""

import numpy as np


def find_run_starts(sorted_values: np.ndarray) -> np.ndarray:
    """Return, for each of `sorted_values`, whether it differs from the one before."""
    is_start = np.ones(len(sorted_values), bool)
    is_start[1:] = sorted_values[1:] != sorted_values[:-1]
    return is_start


def sort_distinct(values: np.ndarray) -> np.ndarray:
    """Return the distinct `values`, sorted."""
    sorted_values = np.sort(values)
    return sorted_values[find_run_starts(sorted_values)]


def find_members(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, whether it is in `sorted_values`."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values
