"""The data commands: download, heldout, tokenize, reclaim, inspect and blend."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from laoyao import DEFAULT_TOKENIZER
from laoyao.cli.app import Json, app, create_option, print_json
from laoyao.errors import UserError

if TYPE_CHECKING:
    from laoyao.data.download import SourceSummary
    from laoyao.data.inspection import DataReport
    from laoyao.data.report_schema import ContaminationReport
    from laoyao.data.tokenize import TokenizationSummary

MAX_PRINTED_ENTRIES = 5

HubName = Annotated[
    Literal["huggingface", "modelscope"], create_option("The hub to download from.", case_sensitive=False)
]


def _exit_with_errors(errors: Sequence[str]) -> None:
    """Log each error, and exit with status 1 if there are any and 0 otherwise."""
    from laoyao.utils.logging import logger

    for error in errors:
        logger.error(error)
    raise typer.Exit(1 if errors else 0)


@app.command()
def download(
    output_directory: Annotated[
        Path, create_option("The output directory. Each category gets a subdirectory.", "--out")
    ],
    mix: Annotated[str, typer.Argument(help="A shipped mix or a TOML file.")] = "laoyao-200b",
    tokens: Annotated[
        float | None, create_option("The token budget, such as 2e9.  [default: the mix's]", min=1, max=1e18)
    ] = None,
    hub: HubName = "huggingface",
    workers: Annotated[int, create_option("The number of concurrent downloads.", min=1)] = 8,
    dry_run: Annotated[
        bool, create_option("List the files, sizes and licences without downloading.", "--dry-run")
    ] = False,
    as_json: Json = False,
) -> None:
    """Download as many files of a mix as its token budget requires. A second run resumes, or tops up."""
    from laoyao.config import load_mix
    from laoyao.data.download import download_files, plan_downloads, summarize_sources
    from laoyao.utils.formatting import format_bytes

    mix_config = load_mix(mix)
    if tokens:
        mix_config = mix_config.with_values({"total_tokens": int(tokens)})
    downloads = plan_downloads(mix_config, hub, output_directory)
    sources = summarize_sources(downloads)
    if not as_json:
        if dry_run:
            for planned in downloads:
                print(f"{planned.file.repo}/{planned.file.path}  {format_bytes(planned.file.size_bytes)}")
        _print_sources(sources)
    errors = [] if dry_run else download_files(downloads, mix_config, output_directory, workers)
    if as_json:
        print_json({"sources": sources, "failed": errors})
    _exit_with_errors(errors)


def _print_sources(sources: Sequence["SourceSummary"]) -> None:
    from laoyao.utils.formatting import format_bytes, format_count, print_table

    rows = [
        [
            source["category"],
            source["repo"],
            len(source["files"]),
            format_bytes(source["bytes"]),
            format_count(source["tokens"]),
            source["licence"],
        ]
        for source in sources
    ]
    print_table(["category", "source", "files", "size", "estimated tokens", "licence"], rows)


@app.command()
def heldout(
    output_directory: Annotated[Path, create_option("The output directory.", "--out")] = Path("dataset/val/data"),
    sources: Annotated[str, create_option("A shipped list of public datasets, or a TOML file.")] = "heldout-2p8k",
    hub: HubName = "huggingface",
    as_json: Json = False,
) -> None:
    """Build the 2,800 held-out items from public datasets."""
    from laoyao.data.heldout_builder import build_heldout

    item_counts = build_heldout(sources, output_directory, hub)
    if as_json:
        print_json(item_counts)
    else:
        print(f"{sum(item_counts.values()):,} items in {len(item_counts)} categories are in {output_directory}")


@app.command()
def tokenize(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Parquet or JSON files, or directories of them.")
    ],
    output_directory: Annotated[Path, create_option("The output directory for the shards and the manifest.", "--out")],
    tokenizer: Annotated[
        str | None,
        create_option(
            f"A directory with tokenizer.json, or a model on the Hugging Face Hub.  [default: {DEFAULT_TOKENIZER}]"
        ),
    ] = None,
    mix: Annotated[
        str | None, create_option("A shipped mix or a TOML file, with shares, columns, filters and budgets.")
    ] = None,
    text_column: Annotated[str | None, create_option("The text column, or a template such as '{q} {a}'.")] = None,
    heldout: Annotated[
        Path | None,
        create_option("Remove documents that contain one of these items.  [default: what `laoyao heldout` built]"),
    ] = None,
    no_heldout: Annotated[bool, create_option("Do not remove held-out items.", "--no-heldout")] = False,
    decontamination: Annotated[
        Literal["ngram", "exact"] | None,
        create_option("How held-out items are matched.  [default: ngram]", case_sensitive=False),
    ] = None,
    allow_removals: Annotated[
        bool | None, create_option("Continue if the held-out set removes an implausible part of a category.")
    ] = None,
    deduplicate: Annotated[bool | None, create_option("Remove exact duplicates.  [default: on]")] = None,
    validation_split: Annotated[
        bool | None, create_option("Keep a few documents of each category for validation.  [default: on]")
    ] = None,
    max_seq_len: Annotated[
        int | None, create_option("Split longer documents in the index, or with 0 none. No token is dropped.", min=0)
    ] = None,
    missing: Annotated[
        Literal["keep", "unlist"] | None,
        create_option("What to do with the shards of every input file that no longer exists.", case_sensitive=False),
    ] = None,
    min_files: Annotated[int, create_option("Wait until a download has written this many files.", min=0)] = 0,
    workers: Annotated[
        int | None, create_option("The number of processes.  [default: up to one for each core]", min=1)
    ] = None,
    part: Annotated[
        str | None,
        create_option("K/N: tokenize every Nth input split, without lock files. Then 1/1 writes the manifest."),
    ] = None,
    extend_from: Annotated[
        Path | None, create_option("Start a new --out with this data directory's shards, inputs and settings.")
    ] = None,
    exclusive: Annotated[
        bool, create_option("Refuse an --out that has other inputs or settings.", "--exclusive")
    ] = False,
    as_json: Json = False,
) -> None:
    """Tokenize text into Megatron shards. A subdirectory or a `category` column names the category.

    The output directory stores its inputs and settings. The defaults apply only to a new one.
    """
    from laoyao.config import load_mix
    from laoyao.data.tokenize import tokenize_corpus
    from laoyao.data.tokenize_settings import TokenizeOptions

    if heldout and no_heldout:
        raise UserError("--heldout and --no-heldout contradict each other; pass one")
    options = TokenizeOptions(
        tokenizer=tokenizer,
        mix=load_mix(mix) if mix else None,
        text_column=text_column,
        heldout=False if no_heldout else heldout,
        decontamination=decontamination,
        allow_removals=allow_removals,
        deduplicate=deduplicate,
        validation_split=validation_split,
        max_seq_len=max_seq_len,
        missing=missing,
        min_files=min_files,
        workers=workers,
        part=part,
        exclusive=exclusive,
        extend_from=extend_from,
    )
    summary = tokenize_corpus(inputs, output_directory, options)
    _log_skipped_input(summary)
    if as_json:
        print_json(summary)
    else:
        _print_tokenization_summary(summary)
    _exit_with_errors([f"{path}: {message}" for path, message in summary["failed"].items()])


def _log_skipped_input(summary: "TokenizationSummary") -> None:
    from laoyao.utils.logging import logger

    for path, reason in summary["ignored"].items():
        logger.warning(f"{path} was not read: {reason}")
    for path, causes in summary["invalid_rows"].items():
        for cause in causes[:MAX_PRINTED_ENTRIES]:
            logger.warning(f"{path}: skipped {cause}")
        if len(causes) > MAX_PRINTED_ENTRIES:
            logger.warning(f"{path} has more invalid rows, which --json lists")


def _print_tokenization_summary(summary: "TokenizationSummary") -> None:
    from laoyao.utils.formatting import print_table

    rows = [[name, *(f"{count:,}" for count in counts.values())] for name, counts in summary["categories"].items()]
    print_table(["category", "documents", "tokens", "duplicates", "held-out", "validation"], rows)
    if summary["contamination"]:
        _print_contamination(summary["contamination"])
    totals = f"{summary['tokens']:,} tokens of {summary['documents']:,} documents in {summary['shards']} shards"
    skip_notes = [f"skipped {count:,} {reason}" for reason, count in summary["skipped"].items()]
    print("; ".join([totals, *skip_notes]))


def _print_contamination(report: "ContaminationReport") -> None:
    print(
        f"Held-out set: {len(report['items']):,} items found in {sum(report['sources'].values()):,} documents; "
        f"{len(report['unidentifiable_items']):,} items are too short or too generic to identify, "
        f"and {report['boilerplate_ngrams']:,} n-grams are boilerplate"
    )
    for label, counts in (("item", report["items"]), ("in", report["sources"])):
        for name, count in list(counts.items())[:MAX_PRINTED_ENTRIES]:
            print(f"  {label} {name}: {count:,}")
        if len(counts) > MAX_PRINTED_ENTRIES:
            print(f"  and {len(counts) - MAX_PRINTED_ENTRIES:,} more, which --json lists")


@app.command()
def reclaim(
    data: Annotated[Path, typer.Argument(help="A data directory.")],
    keep_for: Annotated[
        list[Path] | None, create_option("A run whose shards must stay, if it is not registered. May be repeated.")
    ] = None,
    include_version_1: Annotated[
        bool, create_option("Also delete shards of release 0.1.0, whose runs did not register.", "--include-version-1")
    ] = False,
    dry_run: Annotated[bool, create_option("List the shards without deleting them.", "--dry-run")] = False,
    as_json: Json = False,
) -> None:
    """Delete the shards that the manifest no longer lists and that no registered run uses."""
    from laoyao.data.reclaim import reclaim_shards
    from laoyao.utils.formatting import format_bytes

    report = reclaim_shards(data, keep_for or (), dry_run=dry_run, include_version_1=include_version_1)
    if as_json:
        print_json(report)
        return
    for prefix in report["shards"]:
        print(prefix)
    for prefix, reason in report["kept"].items():
        print(f"Keeping {prefix}: {reason}")
    action = "Would delete" if dry_run else "Deleted"
    print(f"{action} {len(report['shards']):,} shards, {format_bytes(report['bytes'])}")


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(help="A data directory, a run or a checkpoint.")],
    samples: Annotated[int, create_option("The number of documents to show from each category.", min=0, max=1000)] = 1,
    verify: Annotated[bool, create_option("Read and validate every token, or every weight.")] = True,
    tokenizer: Annotated[str | None, create_option("The tokenizer, for shards that other tools wrote.")] = None,
    heldout: Annotated[Path | None, create_option("Count the documents that contain one of these items.")] = None,
    as_json: Json = False,
) -> None:
    """Verify shards or a checkpoint, and summarize the contents."""
    from laoyao.checkpoint.directory import contains_checkpoints

    if contains_checkpoints(path):
        if heldout:
            raise UserError(f"--heldout searches shards, but {path} has checkpoints; pass the data directory")
        validation_errors = _inspect_checkpoint(path, verify=verify, as_json=as_json)
    else:
        validation_errors = _inspect_data(path, tokenizer, samples, heldout, verify=verify, as_json=as_json)
    _exit_with_errors([f"{name}: {message}" for name, message in validation_errors.items()])


def _inspect_data(
    path: Path, tokenizer_name: str | None, sample_count: int, heldout_path: Path | None, *, verify: bool, as_json: bool
) -> dict[str, str]:
    """Print the report of a data directory, and return its validation errors by shard name."""
    from laoyao.data.heldout import read_items
    from laoyao.data.inspection import inspect_shards
    from laoyao.data.manifest import read_manifest
    from laoyao.data.tokenizer import Tokenizer

    manifest = read_manifest(path)
    tokenizer_source = tokenizer_name or manifest.tokenizer_directory
    tokenizer = Tokenizer.from_name(tokenizer_source) if tokenizer_source else None
    if heldout_path and tokenizer is None:
        raise UserError(f"--heldout needs the tokenizer of the shards, and {path} has none; pass --tokenizer")
    items = read_items(heldout_path) if heldout_path else None
    report = inspect_shards(manifest, tokenizer, sample_count, items, verify=verify)
    if as_json:
        print_json(report)
    else:
        _print_data_report(report)
    return report["faults"]


def _print_data_report(report: "DataReport") -> None:
    from laoyao.utils.formatting import print_table

    rows = [
        [
            name,
            category["shards"],
            f"{category['documents']:,}",
            f"{category['tokens']:,}",
            f"{category['share']:.1%}",
            f"{category['mix_share']:.1%}",
        ]
        for name, category in report["categories"].items()
    ]
    print_table(["category", "shards", "documents", "tokens", "data share", "mix share"], rows)
    for name, category in report["categories"].items():
        for text in category["samples"]:
            print(f"{name}: {text!r}")
    if "contamination" in report:
        _print_contamination(report["contamination"])


def _inspect_checkpoint(path: Path, *, verify: bool, as_json: bool) -> dict[str, str]:
    """Print the report of a checkpoint, and return its validation errors by tensor name."""
    from laoyao.checkpoint.directory import find_checkpoint
    from laoyao.checkpoint.reader import CheckpointReader

    report = CheckpointReader(find_checkpoint(path)).describe_tensors(verify=verify)
    if as_json:
        print_json(report)
    else:
        _print_checkpoint_report(report)
    return report["faults"]


def _print_checkpoint_report(report: Mapping[str, Any]) -> None:
    from laoyao.utils.formatting import print_table

    statistic_names = ("rms", "largest")
    rows = []
    for name, tensor in report["tensors"].items():
        shape = " x ".join(map(str, tensor["size"]))
        statistics = ["" if tensor.get(key) is None else f"{tensor[key]:.4g}" for key in statistic_names]
        rows.append([name, shape, *statistics])
    print_table(["tensor", "size", *statistic_names], rows)
    print(", ".join(f"{key} {value}" for key, value in report["shape"].items()))
    optimizer_note = "with optimizer state" if report["has_optimizer"] else "without optimizer state"
    print(
        f"{report['path']}: step {report['step']:,}, {report['parameters']:,} parameters in {report['dtype']}, "
        f"{optimizer_note}"
    )


@app.command()
def blend(
    data: Annotated[Path, typer.Argument(help="A data directory.")],
    mix: Annotated[str | None, create_option("A shipped mix or a TOML file.  [default: the manifest's]")] = None,
    tokens: Annotated[
        float | None, create_option("The run's token count, which enables --max-epochs.", min=1, max=1e18)
    ] = None,
    max_epochs: Annotated[float, create_option("The maximum number of epochs over any category.", min=0.001)] = 4.0,
    as_json: Json = False,
) -> None:
    """Print the weights and prefixes for the --data-path option of Megatron-LM."""
    import shlex

    from laoyao.config import load_mix
    from laoyao.data.inspection import compute_blend
    from laoyao.data.manifest import read_manifest

    manifest = read_manifest(data)
    requested_mix = load_mix(mix) if mix else None
    run_tokens = int(tokens) if tokens else None
    weights = compute_blend(manifest, requested_mix, run_tokens, max_epochs)
    if as_json:
        print_json(weights)
    else:
        for prefix, weight in weights.items():
            print(f"{weight:.9g} {shlex.quote(prefix)}")
