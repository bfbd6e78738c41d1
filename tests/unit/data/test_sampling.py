from hypothesis import given
from hypothesis import strategies as st

from laoyao.data.sampling import StrideSchedule, permute_index


@given(st.integers(1, 300))
def test_permute_index_is_a_permutation(size):
    assert sorted(permute_index(index, size, "key") for index in range(size)) == list(range(size))


@given(st.lists(st.floats(1e-9, 1), min_size=1, max_size=7), st.integers(0, 10**9))
def test_schedule_keeps_each_stream_near_its_share_at_any_position(weights, position):
    shares = {str(index): weight / sum(weights) for index, weight in enumerate(weights)}
    stream, sample_counts = StrideSchedule(shares).locate_sample(position)
    _, next_sample_counts = StrideSchedule(shares).locate_sample(position + 1)
    assert sum(sample_counts.values()) == position
    assert next_sample_counts == sample_counts | {stream: sample_counts[stream] + 1}
    for name, share in shares.items():
        assert abs(sample_counts[name] - share * position) <= len(shares)
