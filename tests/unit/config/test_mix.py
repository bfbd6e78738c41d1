"""The shipped data mix."""

import pytest

from laoyao.config import load_mix


def test_default_mix_has_the_expected_weights_budget_and_fallback():
    mix = load_mix()
    assert list(mix.shares.values()) == pytest.approx([0.4, 0.2, 0.1, 0.1, 0.1, 0.05, 0.05])
    assert mix.total_tokens == 200e9
    assert mix.categories["science"].filler == "english_edu"
