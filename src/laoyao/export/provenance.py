"""The record of an export's origin, which is stored in the export. This module does not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, cast

from laoyao.utils.files import read_record, write_record

PROVENANCE_FILE = "laoyao_export.json"


class ParityResult(TypedDict):
    """How closely the export's fp32 logits match Megatron's."""

    tokens: int  # the length of the input
    max_logit_difference: float
    max_logit: float  # the largest absolute value among Megatron's logits


class Provenance(TypedDict):
    """The checkpoint that an export was made from. The keys are stored, and `laoyao export --json` prints them."""

    checkpoint: str
    step: int
    tokens: int  # consumed in training
    parameters: int
    active: int  # parameters that are active for each token
    tokenizer_sha256: str
    capacity_factor: float | None
    versions: dict[str, str]
    seconds: float  # the duration of the conversion, without the parity check
    proof: ParityResult | None  # None if the parity check was skipped


class StoredProvenance(Provenance):
    """The contents of `PROVENANCE_FILE`."""

    files: list[str]  # every other file that the export wrote


def read_provenance(export_directory: Path) -> StoredProvenance:
    """Read the provenance record of an export."""
    return cast(StoredProvenance, read_record(export_directory / PROVENANCE_FILE))


def write_provenance(export_directory: Path, provenance: Provenance, file_names: Sequence[str]) -> None:
    """Write the provenance record, with the `file_names` that a later export may replace."""
    write_record(export_directory / PROVENANCE_FILE, {**provenance, "files": list(file_names)})


def describe_parity_check(provenance: Provenance) -> str:
    """Return the result of the parity check as a phrase."""
    result = provenance["proof"]
    if result is None:
        return "not compared with Megatron's model"
    return f"fp32 logits within {result['max_logit_difference']:.1e} of Megatron's"
