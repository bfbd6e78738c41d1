"""Commands that use a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laoyao.cli.app import Device, Dtype, Json, ModelDir, TokenizerDir, app, create_option, print_json
from laoyao.utils.processes import suspend_gc_for_imports

if TYPE_CHECKING:
    from laoyao.evaluate.records import Comparison, EvaluationSummary, Metrics, PairedDifference

TrustRemoteCode = Annotated[
    bool, create_option("Run the code that a third-party model includes.", "--trust-remote-code")
]


@app.command("export")
def export_model(
    checkpoint_dir: Annotated[Path, create_option("A run, its checkpoints directory, or one iteration.")],
    output_dir: Annotated[Path, create_option("The directory to write.")],
    tokenizer_dir: TokenizerDir = None,
    dtype: Dtype = "auto",
    run_parity_check: Annotated[
        bool, create_option("Compare the export with Megatron's model, layer by layer.", "--proof/--no-proof")
    ] = True,
    as_json: Json = False,
) -> None:
    """Export a checkpoint as a Hugging Face model, and check its parity with Megatron's model."""
    from laoyao.errors import require_path

    require_path(checkpoint_dir, "the checkpoint directory")
    with suspend_gc_for_imports():
        from laoyao.export.provenance import describe_parity_check
        from laoyao.export.writer import export_checkpoint

    provenance = export_checkpoint(checkpoint_dir, output_dir, tokenizer_dir, dtype, run_parity_check=run_parity_check)
    if as_json:
        print_json(provenance)
    else:
        print(f"Exported step {provenance['step']:,} to {output_dir}: {describe_parity_check(provenance)}")


def _format_interval(bounds: list[float] | None, format_spec: str) -> str:
    if bounds is None:
        return ""
    lower, upper = bounds
    return f"{lower:{format_spec}} to {upper:{format_spec}}"


def _format_accuracy_cells(metrics: "Metrics") -> list[str]:
    if not metrics["mcq_items"]:
        return ["", "", "", ""]
    return [
        f"{metrics['mcq_acc_avg_norm']:.1%}",
        _format_interval(metrics["mcq_acc_avg_norm_ci95"], ".1%"),
        f"{metrics['mcq_acc_sum']:.1%}",
        f"{metrics['mcq_chance']:.1%}",
    ]


def _print_evaluation(summary: "EvaluationSummary") -> None:
    from laoyao.utils.formatting import print_table
    from laoyao.utils.logging import logger

    rows = []
    for category, metrics in [*summary["categories"].items(), ("overall", summary["overall"])]:
        likelihood_cells = [f"{metrics['ppl']:.1f}", f"{metrics['bits_per_byte']:.3f}"]
        rows.append([category, metrics["items"], *likelihood_cells, *_format_accuracy_cells(metrics)])
    print_table(["category", "items", "ppl", "bits/byte", "accuracy", "95% interval", "by sum", "chance"], rows)

    truncated_count = summary["overall"]["truncated"]
    if truncated_count:
        logger.info(f"{truncated_count:,} items were truncated to {summary['max_length']:,} tokens")
    logger.info(f"Each item's score is in {summary['out_dir']}")


@app.command("eval")
def evaluate_model(
    model_dir: ModelDir,
    data: Annotated[Path | None, create_option("JSONL items.  [default: what `laoyao heldout` built]")] = None,
    out_dir: Annotated[Path | None, create_option("For items.jsonl and summary.json.  [default: below evals/]")] = None,
    device: Device = "auto",
    dtype: Dtype = "float32",
    max_length: Annotated[
        int | None, create_option("Truncate items to this many tokens.  [default: the model's context]", min=1)
    ] = None,
    max_items: Annotated[
        int | None, create_option("Score this many items, sampled evenly from the categories.", min=1)
    ] = None,
    samples: Annotated[int, create_option("The number of prompts to continue for the report.", min=0, max=100)] = 3,
    tokenizer_dir: TokenizerDir = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Score a model on held-out items: perplexity, bits per byte and multiple-choice accuracy."""
    from laoyao.evaluate.fingerprint import EvaluationConfig
    from laoyao.evaluate.runner import run_evaluation

    config = EvaluationConfig(model_dir, device, dtype, max_length, tokenizer_dir, trust_remote_code)
    summary = run_evaluation(config, data, out_dir, max_items, samples)
    if as_json:
        print_json(summary)
    else:
        _print_evaluation(summary)


def _format_difference_cells(paired_difference: "PairedDifference | None", format_spec: str) -> list[str]:
    if paired_difference is None:
        return ["", ""]
    return [
        format(paired_difference["difference"], format_spec),
        _format_interval(paired_difference["ci95"], format_spec),
    ]


def _print_comparison(comparison: "Comparison") -> None:
    from laoyao.utils.formatting import print_table

    rows = []
    for category, differences in [*comparison["categories"].items(), ("overall", comparison["overall"])]:
        bits_cells = _format_difference_cells(differences["bits_per_byte"], "+.4f")
        accuracy_cells = _format_difference_cells(differences["mcq_acc_avg_norm"], "+.1%")
        rows.append([category, differences["items"], *bits_cells, *accuracy_cells])
    print_table(["category", "items", "bits/byte", "95% interval", "accuracy", "95% interval"], rows)


@app.command("compare")
def compare_evaluations(
    first: Annotated[Path, typer.Argument(help="An output directory of `laoyao eval`: the baseline.")],
    second: Annotated[Path, typer.Argument(help="The output directory to compare with the baseline.")],
    as_json: Json = False,
) -> None:
    """Compare two evaluations item by item: the second minus the first, with paired 95% intervals."""
    from laoyao.evaluate.storage import read_scored_rows
    from laoyao.evaluate.summary import compare_rows

    comparison = compare_rows(read_scored_rows(first), read_scored_rows(second))
    if as_json:
        print_json(comparison)
    else:
        _print_comparison(comparison)


@app.command("generate")
def generate_continuation(
    model_dir: ModelDir,
    prompt: Annotated[str, create_option("The text to continue.")],
    device: Device = "auto",
    dtype: Dtype = "auto",
    max_new_tokens: Annotated[
        int, create_option("Stop after this many tokens, or when the context is full.", min=1)
    ] = 128,
    temperature: Annotated[float, create_option("The sampling temperature; 0 is greedy decoding.", min=0)] = 0.0,
    top_k: Annotated[int, create_option("Sample from this many most likely tokens; 0 is all.", min=0)] = 0,
    top_p: Annotated[
        float, create_option("Sample from the most likely tokens with this cumulative probability.", min=0, max=1)
    ] = 1.0,
    repetition_penalty: Annotated[float, create_option("Above 1, repeated tokens become less likely.", min=0.01)] = 1.0,
    seed: Annotated[int | None, create_option("Makes sampling reproducible.", min=0, max=2**63 - 1)] = None,
    tokenizer_dir: TokenizerDir = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Continue a prompt, and stream the text."""
    with suspend_gc_for_imports():
        from laoyao.inference.generate import generate_text
        from laoyao.inference.loading import load_model

    text = generate_text(
        load_model(model_dir, device, dtype, tokenizer_dir, trust_remote_code),
        prompt,
        max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stream=not as_json,
    )
    if as_json:
        print_json({"prompt": prompt, "text": text})
