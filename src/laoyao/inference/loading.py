"""Loading a checkpoint, an export or any Hugging Face causal language model as a transformers model."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from laoyao.checkpoint.directory import find_checkpoint
from laoyao.checkpoint.reader import CheckpointReader, parse_dtype
from laoyao.errors import UserError, require_path
from laoyao.export import convert
from laoyao.hf.modeling_laoyao import LaoyaoMoeConfig, LaoyaoMoeForCausalLM
from laoyao.inference.source import ModelKind, ModelSource, resolve_model_source
from laoyao.inference.tokenizer import PromptTokenizer

DEFAULT_CONTEXT_LENGTH = 2048  # for a model whose configuration has no `max_position_embeddings`


class HubModelError(UserError):
    """The model name is not a local path, and loading it from the Hugging Face Hub failed."""


@dataclass
class LoadedModel:
    """A transformers model in evaluation mode, and its tokenizer."""

    model: transformers.PreTrainedModel
    prompt_tokenizer: PromptTokenizer

    @property
    def context_length(self) -> int:
        """The maximum sequence length, in tokens."""
        text_config = self.model.config.get_text_config()
        return getattr(text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH


def parse_device(device_name: str) -> torch.device:
    """Return the device for a value of --device. "auto" is the GPU if there is one."""
    normalized_name = device_name.lower()
    if normalized_name == "auto":
        normalized_name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(normalized_name)
    except RuntimeError:
        raise UserError(f"--device '{device_name}' is not a device name; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"--device {device_name} is not available: {torch.cuda.device_count()} GPUs are visible; "
            "use a visible GPU or --device cpu"
        )
    return device


def load_model(
    model_name: str,
    device_name: str,
    dtype_name: str,
    tokenizer_name: str | None = None,
    trust_remote_code: bool = False,
) -> LoadedModel:
    """Load `model_name`, a path or a Hub name. `dtype_name="auto"` is fp32 on a CPU and the stored dtype on a GPU."""
    convert.silence_transformers()
    device = parse_device(device_name)
    dtype = parse_dtype(dtype_name)
    if dtype is None and device.type == "cpu":
        dtype = torch.float32

    source = resolve_model_source(model_name)
    if source.kind is ModelKind.CHECKPOINT:
        loaded_model = _load_checkpoint(source.path, dtype, tokenizer_name)
    else:
        loaded_model = _load_pretrained(source, dtype, tokenizer_name, trust_remote_code)
    loaded_model.model.to(device).eval()
    return loaded_model


def _load_checkpoint(path: Path, dtype: torch.dtype | None, tokenizer_name: str | None) -> LoadedModel:
    """Convert a Megatron checkpoint in memory."""
    reader = CheckpointReader(find_checkpoint(path))
    tokenizer = convert.resolve_tokenizer(reader, tokenizer_name)
    dtype = dtype or reader.dtype
    config = LaoyaoMoeConfig(**convert.convert_config(reader, tokenizer, dtype))  # type: ignore[arg-type]
    state_dict = convert.convert_tensors(reader, tokenizer.vocab_size, reader.dtype)
    model = LaoyaoMoeForCausalLM.from_pretrained(None, config=config, state_dict=state_dict, dtype=dtype)
    return LoadedModel(model, PromptTokenizer.from_tokenizer(tokenizer, config.max_position_embeddings))


def _load_pretrained(
    source: ModelSource, dtype: torch.dtype | None, tokenizer_name: str | None, trust_remote_code: bool
) -> LoadedModel:
    """Load a model in the Hugging Face format, and report every failure as a `UserError`."""
    if source.kind is not ModelKind.HUB_MODEL:
        source.require_model_directory()
    try:
        loaded_model, missing_keys = _call_from_pretrained(str(source.path), dtype, tokenizer_name, trust_remote_code)
    except Exception as error:  # transformers, safetensors and the Hub client have no common exception type
        raise _create_loading_error(source, error) from None
    if missing_keys:  # transformers has initialized these tensors randomly
        raise UserError(f"{source.path} lacks the tensor {min(missing_keys)}; export or download the model again")
    return loaded_model


def _call_from_pretrained(
    name_or_path: str, dtype: torch.dtype | None, tokenizer_name: str | None, trust_remote_code: bool
) -> tuple[LoadedModel, list[str]]:
    """Return the model, and the names of the tensors that its files lack."""
    config, _unused_options = transformers.PreTrainedConfig.get_config_dict(name_or_path)
    is_laoyao_model = convert.MODEL_CLASS in config.get("auto_map", {}).values()
    options = {"dtype": dtype or "auto", "output_loading_info": True}
    if is_laoyao_model:
        # The class comes from this package, so no code in the model directory is executed.
        model, loading_info = LaoyaoMoeForCausalLM.from_pretrained(name_or_path, moe_capacity_factor=None, **options)
    else:
        model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            name_or_path, trust_remote_code=trust_remote_code, **options
        )

    uses_exported_tokenizer = is_laoyao_model and not tokenizer_name
    tokenizer_class = transformers.PreTrainedTokenizerFast if uses_exported_tokenizer else transformers.AutoTokenizer
    tokenizer = tokenizer_class.from_pretrained(tokenizer_name or name_or_path, trust_remote_code=trust_remote_code)
    return LoadedModel(model, PromptTokenizer(tokenizer)), list(loading_info["missing_keys"])


def _create_loading_error(source: ModelSource, error: Exception) -> UserError:
    if source.kind is ModelKind.HUB_MODEL:
        try:
            require_path(source.path, "the directory")  # its message suggests a similar local path
        except UserError as path_error:
            return HubModelError(f"loading the model from the Hub failed ({type(error).__name__}), and {path_error}")
    first_line = str(error).strip().partition("\n")[0]
    return UserError(f"{source.path} cannot be loaded as a causal language model: {first_line}")
