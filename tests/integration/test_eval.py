"""`laoyao eval` and `laoyao compare` on trained models."""

import json
import math
import shutil
import sys

import pytest
import torch
import transformers
from helpers.support import ROOT, run_cli_error, run_cli_json, run_process, write_jsonl

from laoyao.bench.evaluate import score_with_lm_eval
from laoyao.data.heldout import ITEMS_FILE, read_items, sample_items
from laoyao.evaluate.items import encode_items
from laoyao.evaluate.scoring import Scorer, ScoringRequest
from laoyao.evaluate.storage import read_scored_rows
from laoyao.inference.loading import HubModelError, load_model


@pytest.fixture
def gpt2_directory(export_directory, tmp_path):
    """A model whose architecture does not support packing."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=2048, n_embd=32, n_layer=2, n_head=2, n_positions=256, initializer_range=0.2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    transformers.AutoTokenizer.from_pretrained(export_directory).save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


@pytest.fixture
def evaluate_model(heldout_path, capsys):
    def run_eval(model_directory, output_directory, *arguments):
        paths = ["--model-dir", model_directory, "--data", heldout_path, "--out-dir", output_directory]
        return run_cli_json(capsys, "eval", *paths, *arguments)

    return run_eval


def test_scores_are_independent_of_batch_and_order(export_directory):
    scorer = Scorer(load_model(str(export_directory), "cpu", "float32"))
    continuations = [[7, 8, 9], [4], list(range(20, 30))]
    requests = [ScoringRequest(list(range(5, 5 + prompt_length)), continuations) for prompt_length in (3, 17, 170)]

    def score_unbatched(prompt, continuation):
        ((score,),) = scorer([ScoringRequest(prompt, [continuation])])
        return score

    expected_scores = [
        pytest.approx([score_unbatched(request.prompt, continuation) for continuation in continuations], abs=1e-4)
        for request in requests
    ]
    assert list(scorer(requests)) == expected_scores
    assert list(scorer(requests[::-1])) == expected_scores[::-1]


def assert_scores_match_lm_eval(loaded_model, heldout_path):
    items = sample_items(read_items(heldout_path), 7)
    encoded_items = encode_items(loaded_model.prompt_tokenizer, items, loaded_model.context_length)
    requests = [encoded_item.request for encoded_item in encoded_items]
    expected_scores = score_with_lm_eval(loaded_model, requests, batch_size=4)
    actual_scores = [score for scores in Scorer(loaded_model)(requests) for score in scores]
    assert actual_scores == pytest.approx(expected_scores, abs=1e-3)


@pytest.mark.parametrize("fixture_name", ["export_directory", "gpt2_directory"])
def test_local_model_scores_match_lm_eval(fixture_name, request, heldout_path):
    model_directory = request.getfixturevalue(fixture_name)
    assert_scores_match_lm_eval(load_model(str(model_directory), "cpu", "float32"), heldout_path)


@pytest.mark.network
def test_hub_model_scores_match_lm_eval(heldout_path):
    try:
        loaded_model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu", "float32")
    except HubModelError as error:
        pytest.skip(str(error))
    assert_scores_match_lm_eval(loaded_model, heldout_path)


def assert_summary_aggregates_rows(summary, rows):
    overall = summary["overall"]
    assert overall["items"] == 42
    assert overall["mcq_items"] == 18
    assert overall["mcq_chance"] == pytest.approx(1 / 3)

    mean_nll = sum(row["nll"] for row in rows) / sum(row["tokens"] for row in rows)
    assert overall["ppl"] == pytest.approx(math.exp(mean_nll))
    mcq_rows = [row for row in rows if row["is_mcq"]]
    correct_rows = [row for row in mcq_rows if row["nll"] == min(choice["nll"] for choice in row["choices"].values())]
    assert overall["mcq_acc_sum"] == len(correct_rows) / 18
    assert summary["categories"]["math"]["mcq_acc_avg_norm"] is None


def test_results_are_aggregated_resumed_archived_and_compared(
    evaluate_model, export_directory, trained_run, gpt2_directory, tmp_path, capsys
):
    first_directory = tmp_path / "first"
    second_directory = tmp_path / "second"
    summary = evaluate_model(export_directory, first_directory)
    rows = read_scored_rows(first_directory)
    assert_summary_aggregates_rows(summary, rows)

    # The checkpoint scores as its export does.
    expected_perplexity = pytest.approx(summary["overall"]["ppl"], rel=1e-5)
    assert evaluate_model(trained_run, second_directory)["overall"]["ppl"] == expected_perplexity

    # An interrupted evaluation reuses its complete rows, and drops a truncated one.
    marked_lines = [json.dumps(row | {"marker": 1}) + "\n" for row in rows[:10]]
    (first_directory / "items.jsonl").write_text("".join(marked_lines) + '{"id": "truncated')
    assert evaluate_model(export_directory, first_directory)["overall"]["ppl"] == expected_perplexity
    assert [row.get("marker") for row in read_scored_rows(first_directory)] == [1] * 10 + [None] * 32

    # Another model's evaluation archives the results in its output directory.
    gpt2_summary = evaluate_model(gpt2_directory, second_directory, "--max-items", 14)
    assert {metrics["items"] for metrics in gpt2_summary["categories"].values()} == {2}
    assert len(list(second_directory.glob("earlier-*/summary.json"))) == 1

    comparison = run_cli_json(capsys, "compare", first_directory, second_directory)["overall"]
    lower_bound, _upper_bound = comparison["bits_per_byte"]["ci95"]
    assert comparison["items"] == 14
    assert 0 < lower_bound < comparison["bits_per_byte"]["difference"]


def test_script_reads_the_default_data_with_a_bom_crlf_and_capitalized_keys(export_directory, heldout_path, tmp_path):
    default_directory = tmp_path / "dataset/val/data"
    default_directory.mkdir(parents=True)
    edited_text = "\ufeff" + heldout_path.read_text().replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"')
    (default_directory / ITEMS_FILE).write_bytes(edited_text.encode())
    assert read_items(default_directory) == read_items(heldout_path)

    script = ROOT / "tools/hf_laoyao_moe/eval_heldout_2p8k.py"
    table = run_process(sys.executable, script, "--model-dir", export_directory, cwd=tmp_path).stdout
    assert table.splitlines()[-1].split()[:2] == ["overall", "42"]
    assert len(list(tmp_path.glob("evals/*/summary.json"))) == 1


def test_errors_name_the_invalid_input(export_directory, heldout_path, tmp_path):
    invalid_path = write_jsonl(tmp_path / "invalid.jsonl", [{"text": "fine"}, {"prompt": "no completion"}])
    assert "line 2" in run_cli_error("eval", "--model-dir", export_directory, "--data", invalid_path)

    arguments = ["eval", "--data", heldout_path, "--out-dir", tmp_path / "results", "--model-dir"]
    assert f"did you mean '{export_directory}'" in run_cli_error(*arguments, f"{export_directory}x")
    assert "--device cuda is not available" in run_cli_error(*arguments, export_directory, "--device", "cuda")
    assert "did you mean 'bfloat16'" in run_cli_error(*arguments, export_directory, "--dtype", "bfloat")

    corrupt_directory = shutil.copytree(export_directory, tmp_path / "corrupt")
    (corrupt_directory / "model.safetensors").write_bytes(b"not weights")
    assert "cannot be loaded" in run_cli_error(*arguments, corrupt_directory)
