import pytest
import torch

from laoyao.serve.sequence import SamplingParams, SequenceState

SAMPLE_COUNT = 3000


@pytest.mark.parametrize(
    ("options", "expected_frequencies"),
    [({}, [0.2, 0.5, 0.3]), ({"top_k": 2}, [0, 0.625, 0.375]), ({"top_p": 0.7}, [0, 0.625, 0.375])],
)
def test_sampling_follows_the_truncated_distribution(options, expected_frequencies):
    sequence = SequenceState(0, [0], SamplingParams(max_tokens=1, seed=0, **options), on_update=print)
    logprobs = torch.tensor([0.2, 0.5, 0.3]).log()
    token_ids = torch.tensor([sequence.sample_token(logprobs) for _ in range(SAMPLE_COUNT)])
    frequencies = token_ids.bincount(minlength=3) / SAMPLE_COUNT
    assert frequencies.tolist() == pytest.approx(expected_frequencies, abs=0.03)
