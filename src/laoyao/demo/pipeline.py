"""Print and run each command of the demo, from tokenization to the report."""

import shlex
import subprocess
import sys
from pathlib import Path

from laoyao.data.heldout import ITEMS_FILE
from laoyao.demo.corpus import write_inputs
from laoyao.errors import UserError
from laoyao.utils.files import read_rows
from laoyao.utils.logging import logger

MARKER_FILE = ".laoyao-demo"
PROMPT = "Question: Ann has 3 apples and finds 4 more. How many are there now?\nAnswer:"


def _run_command(command: str, *arguments: object) -> None:
    command_line = [command, *map(str, arguments)]
    logger.info(f"\n$ laoyao {shlex.join(command_line)}")
    process = subprocess.run([sys.executable, "-P", "-m", "laoyao", *command_line])
    if process.returncode != 0:
        raise UserError(f"the demo failed at `laoyao {command}`; run the demo again to resume from there")


def _prepare_inputs(output_directory: Path) -> None:
    marker_path = output_directory / MARKER_FILE
    if output_directory.exists() and any(output_directory.iterdir()) and not marker_path.exists():
        raise UserError(f"--out {output_directory} has files that the demo did not write; choose another --out")
    output_directory.mkdir(parents=True, exist_ok=True)
    marker_path.touch()
    if not (output_directory / "tokenizer" / "tokenizer_config.json").exists():  # `write_inputs` writes it last
        logger.info(f"Writing a corpus, held-out items and a tokenizer to {output_directory}")
        write_inputs(output_directory)


def run_demo(output_directory: Path, step_count: int) -> None:
    """Tokenize, train for `step_count` steps, export, evaluate, generate and report. A second call resumes."""
    _prepare_inputs(output_directory)
    corpus_directory = output_directory / "corpus"
    tokenizer_directory = output_directory / "tokenizer"
    heldout_path = output_directory / "heldout" / ITEMS_FILE
    data_directory = output_directory / "data"
    run_directory = output_directory / "run"
    model_directory = output_directory / "model"
    evaluation_directory = run_directory / "evals" / "final"

    tokenize_options = ["--tokenizer", tokenizer_directory, "--heldout", heldout_path, "--out", data_directory]
    # The corpus and the items come from the same few templates, so it has unusually many near copies of them.
    _run_command("tokenize", corpus_directory, *tokenize_options, "--allow-removals")
    train_options = ["--data", data_directory, "--heldout", heldout_path, "--run-dir", run_directory]
    overrides = [f"train_iters={step_count}", "eval_interval=200", "save_interval=200"]
    _run_command("train", "tiny", *train_options, *overrides)
    _run_command("export", "--checkpoint-dir", run_directory, "--output-dir", model_directory)
    _run_command("eval", "--model-dir", model_directory, "--data", heldout_path, "--out-dir", evaluation_directory)
    _run_command("generate", "--model-dir", model_directory, "--max-new-tokens", 24, "--prompt", PROMPT)
    _run_command("report", run_directory)

    losses = [row["loss"] for row in read_rows(run_directory / "metrics.jsonl")]
    print(
        f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps. "
        f"Everything is in {output_directory}."
    )
