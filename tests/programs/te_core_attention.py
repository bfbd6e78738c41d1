"""Prints the errors of the Triton core attention of the `te` layers against PyTorch's attention, as JSON."""

import json

import torch

from laoyao.bridge.forward_step import _create_packed_seq_params
from laoyao.bridge.layers.attention import compute_attention
from laoyao.bridge.layers.triton_modules import TritonCoreAttentionMixin

# As in Megatron's SelfAttention, the three tensors are views of one projection in TE's packed format.
qkv = torch.randn(150, 2, 4, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
query, key, value = (part.flatten(1, 2) for part in qkv.split([2, 1, 1], dim=2))
params = _create_packed_seq_params("thd", torch.tensor([0, 1, 70, 150], dtype=torch.int32), 80)

actual = TritonCoreAttentionMixin().forward(query, key, value, None, attn_mask_type=None, packed_seq_params=params)
expected = compute_attention(query[None], key[None], value[None], params).squeeze(1)
actual_gradient, expected_gradient = (
    torch.autograd.grad(output.square().sum(), qkv, retain_graph=True)[0] for output in (actual, expected)
)
errors = [(actual - expected).abs().max().item(), (actual_gradient - expected_gradient).abs().max().item()]
print(json.dumps(errors))
