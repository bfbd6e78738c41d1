import pytest
import torch

from laoyao.hf.modeling_laoyao import LaoyaoMoeConfig, LaoyaoRouter


def test_router_applies_softmax_to_the_selected_experts_only():
    router = LaoyaoRouter(LaoyaoMoeConfig(num_experts=4, num_experts_per_tok=2, hidden_size=1))
    router.weight.data = torch.tensor([[2.0], [1.0], [0.0], [-1.0]])
    _logits, routing_weights, _expert_indices = router(torch.ones(1, 1))
    assert routing_weights[0].tolist() == pytest.approx([0.731, 0.269], abs=1e-3)
