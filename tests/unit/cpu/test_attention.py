import itertools

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from laoyao.cpu.attention import compute_blocked_attention

HEAD_DIM = 8


def compute_reference_attention(query, key, value, document_lengths):
    queries, keys, values = (tensor.transpose(0, 1).split(document_lengths, dim=1) for tensor in (query, key, value))
    outputs = [
        F.scaled_dot_product_attention(*document, is_causal=True, enable_gqa=True)
        for document in zip(queries, keys, values, strict=True)
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=6), st.sampled_from([(1, 1), (6, 1), (4, 2)]))
def test_blocked_attention_matches_attention_per_document(document_lengths, head_counts):
    torch.manual_seed(0)
    query_heads, kv_heads = head_counts
    token_count = sum(document_lengths)
    inputs = [
        torch.randn(token_count, heads, HEAD_DIM, requires_grad=True) for heads in (query_heads, kv_heads, kv_heads)
    ]

    actual = compute_blocked_attention(*inputs, [0, *itertools.accumulate(document_lengths)])
    expected = compute_reference_attention(*inputs, document_lengths)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)

    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=2e-5, rtol=1e-4)
