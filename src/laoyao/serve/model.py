"""Loading the served model: Megatron's for a run or a checkpoint, and transformers' for an export."""

from dataclasses import dataclass
from pathlib import Path

import torch

from laoyao.checkpoint.directory import Checkpoint, find_checkpoint
from laoyao.checkpoint.reader import CheckpointReader, parse_dtype
from laoyao.errors import UserError
from laoyao.export.convert import resolve_tokenizer
from laoyao.inference.loading import load_model, parse_device
from laoyao.inference.packed import PackedModel
from laoyao.inference.packed_transformer import PackedTransformer, supports_packing
from laoyao.inference.source import ModelKind, resolve_model_source
from laoyao.inference.tokenizer import PromptTokenizer
from laoyao.utils.logging import redirect_output


@dataclass(frozen=True)
class ServedModel:
    """The model that the scheduler runs."""

    name: str  # the id in /v1/models
    model: PackedModel
    prompt_tokenizer: PromptTokenizer
    context_length: int


def _load_checkpoint(
    checkpoint: Checkpoint, dtype_name: str, tokenizer_name: str | None, log_path: Path
) -> ServedModel:
    reader = CheckpointReader(checkpoint)
    tokenizer = resolve_tokenizer(reader, tokenizer_name)
    dtype = parse_dtype(dtype_name)
    if dtype is None:
        dtype = reader.dtype if torch.cuda.is_available() else torch.float32
    if dtype == torch.float16:
        raise UserError("a checkpoint cannot be served in float16; use --dtype float32 or --dtype bfloat16")
    context_length = reader.provider["seq_length"]
    prompt_tokenizer = PromptTokenizer.from_tokenizer(tokenizer, context_length)
    with redirect_output(log_path):
        from laoyao.bridge.inference import PackedMegatron

        model = PackedMegatron(reader, tokenizer.vocab_size, dtype)
    return ServedModel(checkpoint.path.name, model, prompt_tokenizer, context_length)


def _load_latest_checkpoint(path: Path, dtype_name: str, tokenizer_name: str | None, log_path: Path) -> ServedModel:
    """Retry if a live run prunes the checkpoint during the load, in which case it has saved a newer one."""
    while True:
        checkpoint = find_checkpoint(path)
        try:
            return _load_checkpoint(checkpoint, dtype_name, tokenizer_name, log_path)
        except (UserError, OSError):
            if checkpoint.path.exists():
                raise


def load_served_model(
    model_name: str, device_name: str, dtype_name: str, tokenizer_name: str | None, log_path: Path
) -> ServedModel:
    """Load `model_name` into memory, after which its files are not read again. Megatron's output goes to `log_path`."""
    source = resolve_model_source(model_name)
    if source.kind is ModelKind.CHECKPOINT:
        parse_device(device_name)  # only validates it: Megatron selects its device from the environment
        return _load_latest_checkpoint(source.path, dtype_name, tokenizer_name, log_path)

    loaded_model = load_model(model_name, device_name, dtype_name, tokenizer_name)
    config = loaded_model.model.config
    if not supports_packing(config):
        raise UserError(f"{model_name} is a {config.model_type} model, which this server does not support; use vLLM")
    return ServedModel(
        name=source.path.resolve().name,
        model=PackedTransformer(loaded_model.model),
        prompt_tokenizer=loaded_model.prompt_tokenizer,
        context_length=loaded_model.context_length,
    )
