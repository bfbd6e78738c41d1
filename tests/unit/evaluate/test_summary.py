import math

import pytest

from laoyao.evaluate.summary import compare_rows, compute_wilson_interval


def create_row(item_id, bit_count):
    return {"id": item_id, "category": "a", "bytes": 1, "is_mcq": False, "nll": math.log(2) * bit_count}


def test_wilson_interval_matches_the_tabulated_bounds():
    assert compute_wilson_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)


def test_comparison_has_a_paired_interval():
    first_rows = [create_row(index, bit_count=0) for index in range(4)]
    second_rows = [create_row(index, bit_count=index) for index in range(4)]
    bits_per_byte = compare_rows(first_rows, second_rows)["overall"]["bits_per_byte"]
    assert bits_per_byte["difference"] == pytest.approx(1.5, abs=1e-4)
    assert bits_per_byte["ci95"] == pytest.approx([1.5 - 1.26515, 1.5 + 1.26515], abs=1e-4)
