"""Staging a checkpoint's tensors for the writer process."""

import pickle
from functools import partial

import torch

from laoyao.checkpoint.staging import StagingBuffer


def test_staged_write_copies_tensors_and_pickles_none():
    tensors = [torch.randn(3, 5).T, torch.ones(7, dtype=torch.bfloat16), torch.empty(0, 4), torch.tensor(3)]
    expected = [tensor.clone() for tensor in tensors]
    buffer = StagingBuffer()
    staged_write = buffer.stage_tensors(0, partial(list, tensors), lambda rank, buckets, results: results.put(buckets))
    for tensor in tensors:
        tensor.zero_()
    actual = staged_write.write_files(buffer.memory)
    torch.testing.assert_close(actual, expected)
    assert [tensor.untyped_storage().nbytes() for tensor in actual] == [tensor.nbytes for tensor in expected]
    assert b"_rebuild_tensor" not in pickle.dumps(staged_write.create_buckets)
