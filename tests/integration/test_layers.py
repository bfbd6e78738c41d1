"""The `torch` layers and the losses, compared with Megatron's local layers in this process."""

import dataclasses
import itertools

import pytest
import torch

from laoyao.bridge import parity
from laoyao.bridge.config import create_config_container, create_model_provider
from laoyao.bridge.forward_step import ForwardStep
from laoyao.bridge.layers.fp8 import QuantizedWeightCache
from laoyao.bridge.model import build_model, copy_weights_into, gather_full_tensors
from laoyao.checkpoint.reader import get_tensor_shapes
from laoyao.config import load_recipe
from laoyao.run.directory import RunDirectory

TORCH_FP32_OVERRIDES = ["precision=fp32", "layers=torch"]
REFERENCE_OVERRIDES = ["precision=fp32", "layers=stock", "chunked_loss=false"]
VOCAB_SIZE = 1001


@pytest.fixture(autouse=True)
def disable_compilation():
    with torch.compiler.set_stance("force_eager"):
        yield


def load_tiny_recipe(*overrides):
    return load_recipe("tiny", [*TORCH_FP32_OVERRIDES, f"model.vocab_size={VOCAB_SIZE}", "recompute=none", *overrides])


def compute_token_losses(model, recipe, batch):
    forward_step = ForwardStep(recipe)
    loss_function = forward_step.loss_function
    outputs = []

    def record_loss(**arguments):
        outputs.append(loss_function(**arguments))
        return outputs[-1]

    forward_step.loss_function = record_loss
    forward_step(iter([batch]), model)
    return outputs[0].token_losses


@pytest.mark.parametrize("layers", ["stock", "torch"])
def test_reference_model_has_expected_parameter_count(layers):
    recipe = load_recipe("laoyao-2b-reference", [f"layers={layers}"])
    model = build_model(recipe, perform_initialization=False)  # uninitialized pages use no physical memory
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_151_378_432


@pytest.mark.parametrize("layers", ["stock", "torch"])
def test_model_tensors_match_checkpoint_names_and_shapes(layers):
    recipe = load_tiny_recipe(f"layers={layers}", "model.pad_vocab_to=1")
    tensors = gather_full_tensors(build_model(recipe))
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == get_tensor_shapes(recipe.model)


def test_reference_recipe_maps_to_expected_bridge_config(run_directory_copy):
    run = RunDirectory(run_directory_copy)
    recipe = load_recipe("laoyao-2b-reference", ["layers=te"])
    run.write_record(run.read_record().with_values({"recipe": recipe.model_dump()}))
    config = create_config_container(run, 8)

    expected_model_fields = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "aux_loss",
        "moe_aux_loss_coeff": 0.02,
        "moe_expert_capacity_factor": 1.25,
        "moe_grouped_gemm": True,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "add_bias_linear": False,
        "rotary_interleaved": False,
        "vocab_size": 154856,
        "transformer_impl": "transformer_engine",
    }
    assert {name: getattr(config.model, name) for name in expected_model_fields} == expected_model_fields
    assert config.model.attention_backend.name == "flash"
    assert config.ddp.overlap_grad_reduce
    assert config.ddp.overlap_param_gather
    assert config.optimizer.use_distributed_optimizer
    assert config.mixed_precision.bf16
    assert config.dataset.num_workers == 4


def test_global_balance_loss_coefficient_scales_with_data_parallel_size():
    provider = dataclasses.replace(create_model_provider(load_tiny_recipe("layers=te"), 8))
    assert provider.moe_aux_loss_coeff == pytest.approx(0.16)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["compile=true"],
        ["document_masking=false"],
        ["fused_layers=false"],
        ["recompute=full", "model.capacity_factor=1.0"],
        ["model.grouped_gemm=false", "seq_length=1100"],  # several chunks of the loss
    ],
    ids=str,
)
def test_loss_and_gradients_match_local_layers(overrides):
    errors = parity.compute_relative_errors(
        [*TORCH_FP32_OVERRIDES, *overrides], [*overrides, *REFERENCE_OVERRIDES, "compile=false"]
    )
    assert len(errors) > 25
    assert max(errors.values()) < 2e-5, errors


def test_parity_check_detects_different_model():
    errors = parity.compute_relative_errors([*TORCH_FP32_OVERRIDES, "model.rope_base=100"], REFERENCE_OVERRIDES)
    assert max(errors.values()) > 0.05


def test_fp8_error_is_within_quantization_tolerance():
    size_overrides = ["model.hidden_size=96", "seq_length=100"]
    errors = parity.compute_relative_errors(
        ["layers=torch", "precision=fp8", *size_overrides], [*REFERENCE_OVERRIDES, *size_overrides]
    )
    fc1_error = errors["decoder.layers.0.mlp.linear_fc1.weight"]
    assert errors["loss"] < 2e-3
    assert fc1_error > 0.02  # or else nothing was quantized
    assert fc1_error < 0.25
    assert max(errors.values()) < 0.6


def test_parity_check_has_an_empty_expert_and_little_rounding_error():
    recipe = load_tiny_recipe("precision=bf16", "seq_length=100")
    model = parity._build_model_with_fixed_routing(recipe)
    gradients = parity.compute_loss_and_gradients(model, recipe, parity.create_random_batch(recipe))
    expert_norms = gradients["decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].flatten(1).norm(dim=1)
    assert (expert_norms == 0).nonzero().flatten().tolist() == [1]
    assert max(parity.compare_with_local_layers(recipe.to_dict()).values()) < 0.02


def test_weight_cache_is_renewed_in_each_step():
    cache = QuantizedWeightCache()
    weights = torch.ones(1, 16, 16)
    cache.begin_step()
    first_scale = cache.quantize_weights(weights).scale
    assert cache.quantize_weights(weights).scale is first_scale
    cache.end_step()
    weights.data *= 2
    assert cache.quantize_weights(weights).scale == 2 * first_scale
    cache.begin_step()
    weights.data *= 2
    assert cache.quantize_weights(weights).scale == 4 * first_scale


@pytest.mark.parametrize("overrides", [[], ["fused_layers=false"], ["layers=stock"]], ids=str)
def test_document_masking_isolates_documents(overrides):
    recipe = load_tiny_recipe(*overrides)
    model = build_model(recipe)
    batch = parity.create_random_batch(recipe, batch_size=3)
    document_bounds = itertools.pairwise(batch["cu_seqlens"].tolist())
    start, end = next((start, end) for start, end in document_bounds if start > 0 and end % recipe.seq_length != 0)
    modified_batch = batch | {"tokens": batch["tokens"].clone()}
    modified_batch["tokens"].view(-1)[start : end - 1] = 7

    losses = compute_token_losses(model, recipe, batch)
    loss_changes = (compute_token_losses(model, recipe, modified_batch) - losses).abs().flatten()

    assert loss_changes[start:end].max() > 1e-2
    assert loss_changes[:start].max() < 1e-5
    assert loss_changes[end:].max() < 1e-5
    assert batch["loss_mask"].flatten()[end - 1] == 0


@pytest.mark.parametrize("chunked_loss", ["true", "false"])
def test_vocabulary_padding_is_excluded_from_softmax(chunked_loss):
    recipe = load_tiny_recipe(f"chunked_loss={chunked_loss}")
    model = build_model(recipe)
    batch = parity.create_random_batch(recipe)
    expected_losses = compute_token_losses(model, recipe, batch)

    model.embedding.word_embeddings.weight.data[VOCAB_SIZE:] = 50

    assert torch.equal(compute_token_losses(model, recipe, batch), expected_losses)
    gradients = parity.compute_loss_and_gradients(model, recipe, batch)
    assert not gradients["embedding.word_embeddings.weight"][VOCAB_SIZE:].any()


@pytest.mark.parametrize("balance", ["global", "micro_batch"])
def test_balance_loss_gradient_reaches_router(balance):
    weights = gather_full_tensors(build_model(load_tiny_recipe()))

    def compute_router_gradient(coefficient, micro_batch_count):
        recipe = load_tiny_recipe(f"model.aux_loss={coefficient}", "model.z_loss=0", f"model.balance={balance}")
        model = build_model(recipe)
        copy_weights_into(model, weights.__getitem__)
        batch = parity.create_random_batch(recipe)
        batch["loss_mask"].zero_()  # only the balance loss remains
        for _ in range(micro_batch_count):
            loss, _report_loss = ForwardStep(recipe)(iter([batch]), model)
            loss.backward()
        return model.decoder.layers[1].mlp.router.weight.grad / micro_batch_count

    gradient = compute_router_gradient(0.02, 1)
    assert gradient.norm() > 0
    torch.testing.assert_close(compute_router_gradient(0.04, 1), 2 * gradient, rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(compute_router_gradient(0.02, 4), gradient, rtol=1e-3, atol=1e-6)


def test_experts_are_initialized_independently():
    expert_weights = build_model(load_tiny_recipe()).decoder.layers[1].mlp.experts.linear_fc1.detach().flatten(1)
    assert (torch.corrcoef(expert_weights) - torch.eye(12)).abs().max() < 0.1
    assert expert_weights.std().item() == pytest.approx(0.02, rel=0.05)
