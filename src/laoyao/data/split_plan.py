"""List the splits of a data directory's input files, with what has been tokenized of each."""

from dataclasses import dataclass
from pathlib import Path

from laoyao.config import Source
from laoyao.data.corpus import CorpusFile, InputErrors, describe_file
from laoyao.data.corpus_reader import READ_ERRORS
from laoyao.data.data_record import DataRecord, InputFile, InputState
from laoyao.data.input_splits import InputSplit, split_file
from laoyao.data.shard_metadata import SplitFingerprint, SplitMetadata, StoredReadOptions, StoredSettings
from laoyao.data.split_encoder import read_current_metadata
from laoyao.errors import UserError


@dataclass(eq=False)
class PlannedSplit:
    """One split of an input file. `metadata` is None until it has been tokenized."""

    input_file: InputFile
    split: InputSplit
    fingerprint: SplitFingerprint
    call: int
    """The number of the call that first listed the split, which is the current one if none has."""
    metadata: SplitMetadata | None


def _describe_input(input_file: InputFile, record: DataRecord) -> CorpusFile:
    path = Path(input_file.path)
    reading = input_file.reading
    if reading is None:
        assert input_file.root is not None
        return describe_file(path, Path(input_file.root), record.settings.mix, input_file.text_column)
    source = Source.from_dict({key: reading[key] for key in ("text", "at_least", "one_of")}, path)
    return CorpusFile(path, input_file.name or path.name, reading["category"], reading["by_column"], source)


def _create_read_options(file: CorpusFile) -> StoredReadOptions:
    return {
        "text": file.source.text,
        "at_least": dict(file.source.at_least),
        "one_of": {column: list(values) for column, values in file.source.one_of.items()},
        "category": file.category,
        "by_column": file.uses_category_column,
    }


def plan_splits(
    data_directory: Path, record: DataRecord, settings: StoredSettings, input_errors: InputErrors
) -> list[PlannedSplit]:
    """Return the splits of all listed and readable files in path order, and record the others in `input_errors`."""
    current_call = 1 + max((call for file in record.inputs for call in file.calls.values()), default=-1)
    planned_splits = []
    for input_file in record.inputs:
        if input_file.state is InputState.REMOVED:
            continue
        exists = Path(input_file.path).is_file()
        try:
            file = _describe_input(input_file, record)
            splits = (
                split_file(file) if exists else [InputSplit(file, index, range(0), 0) for index in input_file.calls]
            )
        except READ_ERRORS as error:
            input_errors.record_error(input_file.path, error)
            continue
        fingerprint: SplitFingerprint = {
            "input": input_file.version,
            "reading": _create_read_options(file),
            "settings": input_file.settings or settings,
        }
        for split in splits:
            metadata = read_current_metadata(data_directory, fingerprint, split.index)
            if metadata is None and not exists:
                raise UserError(
                    f"{input_file.path} no longer exists, and its shards are damaged or were made with other settings; "
                    "restore the file, drop it with --missing unlist, or choose another --out"
                )
            call = input_file.calls.get(split.index, current_call)
            planned_splits.append(PlannedSplit(input_file, split, fingerprint, call, metadata))
    return planned_splits
