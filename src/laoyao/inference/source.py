"""Classification of a model argument. This module does not import torch."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from laoyao.checkpoint.directory import contains_checkpoints
from laoyao.errors import require_path
from laoyao.export.provenance import PROVENANCE_FILE


class ModelKind(Enum):
    """What a model argument refers to."""

    CHECKPOINT = auto()  # a run, its checkpoints directory, or one iteration
    EXPORT = auto()  # a directory that `laoyao export` wrote
    LOCAL_MODEL = auto()  # any other local path, which should be a Hugging Face model directory
    HUB_MODEL = auto()  # a name such as "owner/model" that is not a local path


@dataclass(frozen=True)
class ModelSource:
    """A classified model argument. For a Hub model, `path` is the repository's name."""

    kind: ModelKind
    path: Path

    def require_model_directory(self) -> None:
        """Raise a `UserError` unless `path` is a local directory with a config.json."""
        require_path(self.path, "the model directory")
        require_path(self.path / "config.json", "the model configuration")


def resolve_model_source(model_name: str) -> ModelSource:
    """Classify `model_name`, a path or a Hub name, without validating or loading the model."""
    path = Path(model_name).expanduser()
    if path.is_dir() and contains_checkpoints(path):
        return ModelSource(ModelKind.CHECKPOINT, path)
    if (path / PROVENANCE_FILE).exists():
        return ModelSource(ModelKind.EXPORT, path)
    is_hub_name = not path.is_absolute() and len(path.parts) <= 2
    if is_hub_name and not path.exists():
        return ModelSource(ModelKind.HUB_MODEL, path)
    return ModelSource(ModelKind.LOCAL_MODEL, path)
