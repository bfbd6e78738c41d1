"""Parity checks between layer backends: from the same weights and batch, compare the loss and every gradient."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from laoyao.bridge.dataset import collate_batch
from laoyao.bridge.forward_step import ForwardStep
from laoyao.bridge.model import build_model, copy_weights_into, gather_full_tensors
from laoyao.config import Recipe, load_recipe
from laoyao.config.schema import ConfigDict
from laoyao.plan.hardware import has_compiler

# A head_dim of 64, which every attention kernel supports, and a vocabulary that needs padding.
TINY_OVERRIDES = ["model.hidden_size=384", "model.vocab_size=1001", "seq_length=320", "recompute=none"]
REFERENCE_OVERRIDES = {
    "layers": "stock",
    "precision": "fp32",
    "chunked_loss": False,
    "compile": False,
    "own_kernels": False,
    "recompute": "none",
    "optimizer.name": "adam",
}
EOS_TOKEN_ID = 0
BATCH_SIZE = 2
FIRST_DOCUMENT_LENGTHS = (1, 2, 40)  # shorter than a tile; the other documents have random lengths
UNSELECTED_EXPERT_BIAS = -30.0  # far below any router logit


def create_random_batch(
    recipe: Recipe, batch_size: int = BATCH_SIZE, mean_length: float | None = None
) -> Mapping[str, Any]:
    """Return a reproducible collated batch of documents with random lengths. Their mean defaults to half a sequence."""
    mean_length = mean_length or recipe.seq_length / 2
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, recipe.model.vocab_size, (batch_size, recipe.seq_length + 1))
    tokens[rng.random(tokens.shape) < 1 / mean_length] = EOS_TOKEN_ID
    document_ends = np.cumsum(FIRST_DOCUMENT_LENGTHS) - 1
    tokens[0, document_ends[document_ends < recipe.seq_length]] = EOS_TOKEN_ID
    return collate_batch([(sequence, None) for sequence in tokens], EOS_TOKEN_ID, recipe.document_masking)


def compute_loss_and_gradients(model: torch.nn.Module, recipe: Recipe, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return "loss", and each fp32 gradient under its weight's checkpoint name. This overwrites the model's weights."""
    main_grads = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in model.parameters()]
    # Megatron's DDP sets these attributes for the kernels that accumulate gradients in place.
    for parameter, main_grad in zip(model.parameters(), main_grads, strict=True):
        vars(parameter).update(main_grad=main_grad, grad_added_to_main_grad=False)

    with torch.compiler.set_stance("default" if recipe.compile and has_compiler() else "force_eager"):
        output, report_loss = ForwardStep(recipe)(iter([batch]), model)
        loss, _token_count, _metrics = report_loss(output)
        loss.backward()

    for parameter, main_grad in zip(model.parameters(), main_grads, strict=True):
        if parameter.grad is not None and not _has_placeholder_gradient(parameter):
            main_grad += parameter.grad
        parameter.grad = None
        parameter.data = main_grad  # so that `gather_full_tensors` names and stacks the gradients as it does weights
    return {"loss": loss.detach()} | gather_full_tensors(model)


def _has_placeholder_gradient(parameter: torch.nn.Parameter) -> bool:
    """Return whether `parameter.grad` is uninitialized, because a kernel has added the gradient to `main_grad`."""
    return getattr(parameter, "grad_added_to_main_grad", False) and not getattr(parameter, "zero_out_wgrad", False)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def _create_routing_bias(recipe: Recipe) -> Tensor:
    """Return a bias [batch * seq, expert_count] for the router logits that selects each token's experts at random.

    Later experts receive more tokens. The second expert receives none, unless every token needs all experts.
    """
    expert_count = recipe.model.experts
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(BATCH_SIZE * recipe.seq_length, expert_count, generator=generator)
    scores *= torch.linspace(0.7, 1, expert_count)
    scores[:, 1:2] = -1
    selected_experts = scores.topk(recipe.model.top_k, dim=1).indices
    return torch.full_like(scores, UNSELECTED_EXPERT_BIAS).scatter_(1, selected_experts, 0.0)


def _add_routing_bias(compute_logits: Callable[[Tensor], Tensor], bias: Tensor, hidden_states: Tensor) -> Tensor:
    logits = compute_logits(hidden_states)
    # Transformer Engine's packed format has a single row, in which the sequences follow each other.
    row_length, row_count, expert_count = logits.shape
    return logits + bias.view(row_count, row_length, expert_count).transpose(0, 1).to(logits)


def _build_model_with_fixed_routing(recipe: Recipe) -> torch.nn.Module:
    """Otherwise rounding sends some tokens to other experts, and the resulting error would hide that of a kernel."""
    model = build_model(recipe).train()
    bias = _create_routing_bias(recipe)
    for module in model.modules():
        if isinstance(module, TopKRouter):
            module.gating = partial(_add_routing_bias, module.gating, bias)
    return model


def _compare_recipes(recipe: Recipe, reference: Recipe) -> dict[str, float]:
    model = _build_model_with_fixed_routing(recipe)
    # Rounded to bf16, so that models of any precision have exactly the same weights.
    weights = {name: tensor.bfloat16() for name, tensor in gather_full_tensors(model).items()}
    copy_weights_into(model, weights.__getitem__)
    actual = compute_loss_and_gradients(model, recipe, create_random_batch(recipe))

    model = _build_model_with_fixed_routing(reference)
    copy_weights_into(model, weights.__getitem__)
    expected = compute_loss_and_gradients(model, reference, create_random_batch(reference))
    return {name: _compute_relative_error(actual[name], expected[name]) for name in expected}


def compute_relative_errors(overrides: list[str], reference_overrides: list[str]) -> dict[str, float]:
    """Return the relative L2 error of the loss and of each gradient, between two variants of the `tiny` recipe."""
    recipe = load_recipe("tiny", [*TINY_OVERRIDES, *overrides])
    reference = load_recipe("tiny", [*TINY_OVERRIDES, *reference_overrides])
    return _compare_recipes(recipe, reference)


def remove_model_parallelism(recipe: Recipe) -> Recipe:
    """Return the recipe for a single rank, with the loss backend that it has on several."""
    parallel_sizes = {f"{kind}_parallel": 1 for kind in ("tensor", "pipeline", "expert", "context")}
    return recipe.with_values(parallel_sizes | {"chunked_loss": recipe.uses_chunked_loss})


def compare_with_local_layers(recipe_values: ConfigDict) -> dict[str, float]:
    """Return the same errors for a resolved recipe, relative to Megatron's local layers and loss in fp32."""
    recipe = remove_model_parallelism(Recipe.from_dict(recipe_values, "the parity check"))
    return _compare_recipes(recipe, recipe.with_values(REFERENCE_OVERRIDES))
