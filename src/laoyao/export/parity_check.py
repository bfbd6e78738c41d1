"""Comparison of an export with Megatron's model of the same checkpoint, layer by layer, in fp32."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from laoyao.checkpoint.reader import CheckpointReader
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.tokenizer_check import PROBE_TEXTS
from laoyao.errors import UserError
from laoyao.export.convert import format_dtype, silence_transformers
from laoyao.export.provenance import ParityResult
from laoyao.utils.dependencies import ensure_bridge
from laoyao.utils.subprocess_call import CallError, call_in_subprocess

RELATIVE_TOLERANCE = 1e-4  # of each output's largest absolute value; two fp32 implementations differ by about 1e-6
INPUT_LENGTH = 64  # tokens


@dataclass(frozen=True)
class ModelOutputs:
    """The results of one forward pass over one sequence."""

    input_ids: Tensor  # [1, token_count]
    hidden_states: Tensor  # each layer's output, [layer_count, token_count, hidden_size]
    logits: Tensor  # [token_count, vocab_size]; Megatron's include the vocabulary's padding


def _create_input_ids(tokenizer: Tokenizer, max_length: int) -> list[int]:
    """Return the ids of some text, followed by ids that are evenly spaced over the vocabulary."""
    encode = tokenizer.create_encoder("tokenizers")
    probe_ids, _lengths = encode(PROBE_TEXTS[:1])
    text_ids = probe_ids[: INPUT_LENGTH // 2].tolist()
    spaced_ids = torch.linspace(0, tokenizer.vocab_size - 1, INPUT_LENGTH - len(text_ids)).long().tolist()
    return (text_ids + spaced_ids)[:max_length]


def compute_megatron_outputs(reader: CheckpointReader, tokenizer: Tokenizer, dtype: torch.dtype) -> ModelOutputs:
    """Run Megatron's model in fp32 on the CPU, with the checkpoint's weights rounded to `dtype`.

    It runs in a subprocess, so that its memory is released before the export is loaded.
    """
    input_ids = _create_input_ids(tokenizer, reader.provider["seq_length"])
    ensure_bridge()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment.pop("RANK", None)  # with RANK set, the subprocess would try to join this job's process group
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory) / "outputs.safetensors"
        try:
            call_in_subprocess(
                "laoyao.bridge.reference:write_reference_outputs",
                environment,
                checkpoint_path=str(reader.checkpoint.path),
                input_ids=input_ids,
                dtype_name=format_dtype(dtype),
                output_path=str(output_path),
            )
        except CallError as error:
            raise UserError(
                f"Megatron could not run the checkpoint: {error}; --no-proof skips the parity check"
            ) from None
        tensors = load_file(output_path)
        # The loaded tensors are memory-mapped from a file that is about to be deleted.
        return ModelOutputs(torch.tensor([input_ids]), tensors["hidden_states"].clone(), tensors["logits"].clone())


def _compute_export_outputs(export_directory: Path, input_ids: Tensor) -> ModelOutputs:
    from laoyao.hf.modeling_laoyao import LaoyaoMoeForCausalLM

    silence_transformers()
    model, loading_info = LaoyaoMoeForCausalLM.from_pretrained(
        export_directory, dtype=torch.float32, output_loading_info=True
    )
    mismatched_keys = [*loading_info["missing_keys"], *loading_info["unexpected_keys"]]
    if mismatched_keys:
        raise UserError(
            f"transformers reports the export's tensor {min(mismatched_keys)} as missing or unexpected; "
            "nothing was written"
        )

    hidden_states: list[Tensor] = []

    def record_output(_layer: torch.nn.Module, _inputs: object, output: Tensor) -> None:
        hidden_states.append(output[0])

    for layer in model.model.layers:
        layer.register_forward_hook(record_output)
    with torch.inference_mode():
        logits = model(input_ids).logits[0]
    return ModelOutputs(input_ids, torch.stack(hidden_states), logits)


def _compare_output(name: str, actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Return the largest absolute difference and expected value. Raise if the difference exceeds the tolerance."""
    max_difference = float((actual - expected).abs().max())
    max_value = float(expected.abs().max())
    is_within_tolerance = max_difference <= RELATIVE_TOLERANCE * max_value  # False for NaN
    if not is_within_tolerance:
        raise UserError(
            f"the export first differs from Megatron's model in {name}, by {max_difference:.2g} "
            f"in values up to {max_value:.2g}; nothing was written"
        )
    return max_difference, max_value


def check_parity(export_directory: Path, expected: ModelOutputs) -> ParityResult:
    """Run the export on `expected.input_ids`, and raise a `UserError` that names the first output that differs."""
    actual = _compute_export_outputs(export_directory, expected.input_ids)
    for layer_index, hidden_states in enumerate(actual.hidden_states):
        _compare_output(f"layer {layer_index}", hidden_states, expected.hidden_states[layer_index])
    vocab_size = actual.logits.shape[1]
    max_difference, max_logit = _compare_output("the logits", actual.logits, expected.logits[:, :vocab_size])
    return {"tokens": expected.input_ids.numel(), "max_logit_difference": max_difference, "max_logit": max_logit}
