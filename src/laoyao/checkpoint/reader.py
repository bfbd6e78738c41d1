"""Reading a checkpoint's shape and weights, without Megatron and without executing any code stored in it."""

import math
import pickle
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
import torch.distributed.checkpoint as dcp

from laoyao.checkpoint.directory import Checkpoint
from laoyao.config import Shape
from laoyao.config.shape import validate_architecture
from laoyao.errors import UserError, suggest_match

EMBEDDING = "embedding.word_embeddings.weight"
TRAINING_STATE_PREFIXES = ("optimizer.", "chained_", "rng_state", "rerun_state")
NORM_CHUNK_ROWS = 1024  # limits the size of the float64 copy
DTYPES_BY_SHORT_NAME = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The only globals that a `.metadata` pickle may reference, by module.
ALLOWED_METADATA_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.planner": {
        "BytesIOWriteData",
        "SavePlan",
        "TensorWriteData",
        "WriteItem",
        "WriteItemType",
    },
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class StorageRecord(NamedTuple):
    """The location of one tensor chunk or serialized object. `offset` and `length` are in bytes."""

    name: str
    path: Path
    offset: int
    length: int


class TensorDescription(TypedDict):
    """A tensor's shape, and after verification its root mean square and its largest absolute value."""

    size: tuple[int, ...]
    rms: NotRequired[float]
    largest: NotRequired[float]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        """Resolve a global only if it is in `ALLOWED_METADATA_GLOBALS`."""
        if name not in ALLOWED_METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it references {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class _SafeStorageReader(dcp.FileSystemReader):
    """torch's reader already loads tensors as data only, but it would unpickle anything in `.metadata`."""

    @cached_property
    def metadata(self) -> dcp.Metadata:
        directory = Path(self.path)
        metadata_path = directory / ".metadata"
        required_file_sizes: dict[str, int] = {}
        try:
            with metadata_path.open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
            for record in metadata.storage_data.values():
                previous_size = required_file_sizes.get(record.relative_path, 0)
                required_file_sizes[record.relative_path] = max(previous_size, record.offset + record.length)
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"{metadata_path} cannot be read: {error}") from None
        for name, required_size in required_file_sizes.items():
            path = directory / name
            if not path.is_file() or path.stat().st_size < required_size:
                raise UserError(f"{path} is missing or truncated")
        return metadata

    def read_metadata(self, *_: object, **__: object) -> dcp.Metadata:
        """Return the safely unpickled metadata to `dcp.load`."""
        return self.metadata


def read_storage_records(checkpoint_directory: Path) -> list[StorageRecord]:
    """Return every record of a checkpoint, including those of the optimizer."""
    storage = _SafeStorageReader(checkpoint_directory).metadata.storage_data
    return [
        StorageRecord(index.fqn, checkpoint_directory / record.relative_path, record.offset, record.length)
        for index, record in storage.items()
    ]


def get_tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Return the shape of every weight of the model, by the name that Megatron uses with Transformer Engine."""
    hidden_size = shape.hidden_size
    expert_count = shape.experts
    tensor_shapes: dict[str, tuple[int, ...]] = {
        EMBEDDING: (shape.vocab_size, hidden_size),
        "decoder.final_layernorm.weight": (hidden_size,),
    }
    attention_shapes = {
        "self_attention.linear_qkv.layer_norm_weight": (hidden_size,),
        "self_attention.linear_qkv.weight": (shape.qkv_size, hidden_size),
        "self_attention.linear_proj.weight": (hidden_size, hidden_size),
    }
    dense_mlp_shapes = {
        "mlp.linear_fc1.layer_norm_weight": (hidden_size,),
        "mlp.linear_fc1.weight": (2 * shape.mlp_size, hidden_size),
        "mlp.linear_fc2.weight": (hidden_size, shape.mlp_size),
    }
    moe_shapes = {
        "pre_mlp_layernorm.weight": (hidden_size,),
        "mlp.router.weight": (expert_count, hidden_size),
        "mlp.experts.experts.linear_fc1.weight": (expert_count, 2 * shape.expert_size, hidden_size),
        "mlp.experts.experts.linear_fc2.weight": (expert_count, hidden_size, shape.expert_size),
    }
    for layer_index in range(shape.layers):
        mlp_shapes = moe_shapes if layer_index in shape.moe_layers else dense_mlp_shapes
        for name, tensor_shape in (attention_shapes | mlp_shapes).items():
            tensor_shapes[f"decoder.layers.{layer_index}.{name}"] = tensor_shape
    return tensor_shapes


class CheckpointReader:
    """Reads a checkpoint's weights. Any setting or tensor that our model does not have raises `UserError`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.provider = checkpoint.read_run_config()["model"]
        """The fields of Bridge's GPTModelProvider."""
        self._storage_reader = _SafeStorageReader(checkpoint.path)
        self._weight_metadata = {
            name: entry
            for name, entry in self._storage_reader.metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
            and not name.startswith(TRAINING_STATE_PREFIXES)
            and "_extra_state" not in name
        }
        if EMBEDDING not in self._weight_metadata:
            raise UserError(f"{checkpoint.path} lacks the tensor {EMBEDDING}")
        embedding = self._weight_metadata[EMBEDDING]
        self.dtype = embedding.properties.dtype
        validate_architecture(self.provider, checkpoint.path)
        padded_provider = self.provider | {"vocab_size": embedding.size[0]}
        self.shape = Shape.from_megatron(padded_provider, checkpoint.path / "run_config.yaml")
        self.tensor_shapes = get_tensor_shapes(self.shape)
        self._validate_tensors()

    def _get_stored_name(self, name: str) -> str:
        """Without Transformer Engine, Megatron stores the norm before the experts under a dense layer's name."""
        dense_name = name.replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
        if name not in self._weight_metadata and dense_name in self._weight_metadata:
            return dense_name
        return name

    def _validate_tensors(self) -> None:
        path = self.checkpoint.path
        expected_names = {self._get_stored_name(name) for name in self.tensor_shapes}
        unexpected_names = self._weight_metadata.keys() - expected_names
        if unexpected_names:
            raise UserError(f"{path} has the tensor {min(unexpected_names)}, which laoyao cannot represent")
        for name, expected_shape in self.tensor_shapes.items():
            entry = self._weight_metadata.get(self._get_stored_name(name))
            if entry is None:
                raise UserError(f"{path} lacks the tensor {name}")
            actual_shape = tuple(entry.size)
            if actual_shape != expected_shape:
                raise UserError(
                    f"{path}: {name} has the size {actual_shape}, but run_config.yaml implies {expected_shape}"
                )
            stored_element_count = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
            if stored_element_count != math.prod(expected_shape):
                raise UserError(f"{path} contains only a part of the tensor {name}")

    @property
    def has_optimizer(self) -> bool:
        return any("optimizer." in name for name in self._storage_reader.metadata.state_dict_metadata)

    def read_tensor(self, name: str) -> torch.Tensor:
        """Return the unsharded tensor `name` on the CPU, with the shape `tensor_shapes[name]` and its stored dtype."""
        stored_name = self._get_stored_name(name)
        tensor = torch.empty(self.tensor_shapes[name], dtype=self._weight_metadata[stored_name].properties.dtype)
        with warnings.catch_warnings(action="ignore"):
            try:
                dcp.load({stored_name: tensor}, storage_reader=self._storage_reader, no_dist=True)
            except dcp.CheckpointException:
                raise UserError(f"{self.checkpoint.path}: the tensor {name} is damaged") from None
        return tensor

    def describe_tensors(self, *, verify: bool) -> dict[str, Any]:
        """Return the result of `laoyao inspect`. With `verify`, read every weight and check that it is finite."""
        descriptions = {name: TensorDescription(size=shape) for name, shape in self.tensor_shapes.items()}
        validation_errors = {}
        if verify:
            for name in self.tensor_shapes:
                description = _describe_finite_tensor(self.read_tensor(name))
                if description is None:
                    validation_errors[name] = "it has values that are not finite"
                else:
                    descriptions[name] = description
        return {
            "path": str(self.checkpoint.path),
            "step": self.checkpoint.step,
            "shape": self.shape.model_dump(mode="json"),
            "parameters": self.shape.count_parameters(),
            "dtype": _get_dtype_name(self.dtype),
            "has_optimizer": self.has_optimizer,
            "tensors": descriptions,
            "faults": validation_errors,
        }


def _describe_finite_tensor(tensor: torch.Tensor) -> TensorDescription | None:
    """Return the tensor's statistics, or None if it has a value that is not finite."""
    rows = tensor.view(-1, tensor.shape[-1])
    row_norms = torch.cat([chunk.double().norm(dim=1) for chunk in rows.split(NORM_CHUNK_ROWS)])
    if not row_norms.isfinite().all():
        return None
    minimum, maximum = rows.aminmax()
    return TensorDescription(
        size=tuple(tensor.shape),
        rms=float(row_norms.norm()) / rows.numel() ** 0.5,
        largest=max(abs(float(minimum)), abs(float(maximum))),
    )


def _get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype | None:
    """Return the dtype for a name such as `bf16` or `bfloat16`, in any case, or None for `auto`."""
    dtypes_by_name: dict[str, torch.dtype | None] = {"auto": None, **DTYPES_BY_SHORT_NAME}
    dtypes_by_name |= {_get_dtype_name(dtype): dtype for dtype in DTYPES_BY_SHORT_NAME.values()}
    if name.lower() not in dtypes_by_name:
        raise UserError(f"no dtype is named '{name}'{suggest_match(name, dtypes_by_name)}")
    return dtypes_by_name[name.lower()]
