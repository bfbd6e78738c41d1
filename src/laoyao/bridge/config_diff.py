"""Comparison of a planned run's Bridge configuration with the one stored in a checkpoint."""

import os
import tempfile
from pathlib import Path

import yaml
from megatron.bridge.training.config import runtime_config_update

from laoyao.bridge.config import create_config_container
from laoyao.checkpoint.directory import Checkpoint
from laoyao.config.schema import ConfigDict, flatten_keys
from laoyao.run.directory import RunDirectory
from laoyao.run.record import RunRecord

COMPARED_SECTIONS = (
    "model",
    "mixed_precision",
    "optimizer",
    "scheduler",
    "ddp",
    "train",
    "validation",
    "checkpoint",
    "rng",
)
# Bridge sets these keys during the setup of training.
RUNTIME_KEY_SUFFIXES = ("_target_", "_func", "timers", "_pg_collection", "use_cpu_initialization")


def _serialize_config(run: RunDirectory, record: RunRecord) -> ConfigDict:
    """Return the configuration for `record` as Bridge would store it in run_config.yaml."""
    rank_count = record.attempts[-1].rank_count
    os.environ["WORLD_SIZE"] = str(rank_count)
    config = create_config_container(run, rank_count, record)
    runtime_config_update(config)
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        config.to_yaml(file.name)
        return yaml.safe_load(Path(file.name).read_text())


def compare_with_checkpoint(
    run_directory: str, record: ConfigDict, checkpoint_directory: str
) -> dict[str, list[object]]:
    """Return `[old value, new value]` for each dotted key of the checkpoint's run_config.yaml that would change.

    `record` is a serialized `RunRecord`. Call this in a subprocess, because it sets WORLD_SIZE.
    """
    planned_record = RunRecord.from_dict(record, "the plan")
    new_values = flatten_keys(_serialize_config(RunDirectory(Path(run_directory)), planned_record))
    old_values = flatten_keys(Checkpoint(Path(checkpoint_directory)).read_run_config())
    changes = {}
    for key, new_value in new_values.items():
        is_compared = key.startswith(COMPARED_SECTIONS) and not key.endswith(RUNTIME_KEY_SUFFIXES)
        if is_compared and key in old_values and old_values[key] != new_value:
            changes[key] = [old_values[key], new_value]
    return changes
