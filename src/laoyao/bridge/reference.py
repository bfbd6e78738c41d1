"""The fp32 outputs of Megatron's local layers for a checkpoint: the reference for the export's parity check."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from laoyao.bridge.model import build_model, create_inference_recipe, load_weights
from laoyao.checkpoint.directory import Checkpoint
from laoyao.checkpoint.reader import CheckpointReader, parse_dtype


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def _compute_outputs(
    reader: CheckpointReader, input_ids: Tensor, weight_dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """Run `input_ids` [1, token_count] in fp32, with the weights rounded to `weight_dtype`."""
    recipe = create_inference_recipe(reader, "stock", "fp32")
    model = build_model(recipe, perform_initialization=False, bias_activation_fusion=False).eval()
    load_weights(model, reader, weight_dtype)

    layer_outputs: list[Tensor] = []

    def record_output(_layer: torch.nn.Module, _inputs: object, output: tuple[Tensor, ...]) -> None:
        hidden_states = output[0]  # [token_count, 1, hidden_size]
        layer_outputs.append(hidden_states[:, 0].clone())

    for layer in model.decoder.layers:
        layer.register_forward_hook(record_output)

    token_count = input_ids.shape[1]
    # In Megatron's masks, True marks the keys that a query must not attend to.
    causal_mask = torch.ones(1, 1, token_count, token_count, dtype=torch.bool, device=input_ids.device).triu(1)
    logits = model(input_ids, position_ids=None, attention_mask=causal_mask)[0]
    return {"hidden_states": torch.stack(layer_outputs), "logits": logits}


def write_reference_outputs(checkpoint_path: str, input_ids: list[int], dtype_name: str, output_path: str) -> None:
    """Run one sequence through the checkpoint, with its weights rounded to `dtype_name`. Called in a subprocess.

    The safetensors file `output_path` receives `hidden_states` [layer_count, token_count, hidden_size] and `logits`
    [token_count, padded_vocab_size].
    """
    reader = CheckpointReader(Checkpoint(Path(checkpoint_path)))
    outputs = _compute_outputs(reader, torch.tensor([input_ids]), parse_dtype(dtype_name))
    save_file(outputs, output_path)
