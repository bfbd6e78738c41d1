"""Using an export: its forward pass, generation and fine-tuning."""

import sys

import pytest
import torch
from helpers.support import ROOT, run_cli_json, run_process
from transformers import AutoModelForCausalLM, AutoTokenizer

from laoyao.hf.modeling_laoyao import LaoyaoMoeForCausalLM

PROMPTS = ["Question: Ann has", "def f(x):\n    if x is None:\n"]
MAX_NEW_TOKENS = 20
GENERATE_ARGUMENTS = ["--prompt", PROMPTS[0], "--max-new-tokens", MAX_NEW_TOKENS]


@pytest.fixture(scope="module")
def model(export_directory):
    return LaoyaoMoeForCausalLM.from_pretrained(export_directory, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tokenizer(export_directory):
    return AutoTokenizer.from_pretrained(export_directory)


def generate_greedily(model, tokenizer, prompts, **options):
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    output_ids = model.generate(**batch, max_new_tokens=MAX_NEW_TOKENS, do_sample=False, **options)
    prompt_length = batch.input_ids.shape[1]
    return tokenizer.batch_decode(output_ids[:, prompt_length:], skip_special_tokens=True)


@pytest.fixture(scope="module")
def expected_texts(model, tokenizer):
    """The continuations of `PROMPTS`, without batching or a KV cache."""
    return [generate_greedily(model, tokenizer, [prompt], use_cache=False)[0] for prompt in PROMPTS]


@torch.no_grad()
def test_logits_are_independent_of_padding_and_other_rows(model):
    input_ids = torch.arange(300, 320)
    padding_length = 5
    padded_ids = torch.cat([torch.zeros(padding_length).long(), input_ids])
    batch = torch.stack([padded_ids, torch.arange(len(padded_ids))])
    attention_mask = torch.ones_like(batch)
    attention_mask[0, :padding_length] = 0
    position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)

    batch_logits = model(batch, attention_mask=attention_mask, position_ids=position_ids).logits
    expected_logits = model(input_ids[None]).logits[0]
    torch.testing.assert_close(batch_logits[0, padding_length:], expected_logits, atol=1e-4, rtol=0)


@torch.no_grad()
def test_logits_are_independent_of_later_tokens(model):
    input_ids = torch.arange(300, 320)[None]
    modified_ids = input_ids.clone()
    modified_ids[0, -1] = input_ids[0, 0]
    torch.testing.assert_close(model(modified_ids).logits[0, :-1], model(input_ids).logits[0, :-1], atol=1e-4, rtol=0)


def test_batched_cached_generation_matches_uncached_generation(model, tokenizer, expected_texts):
    assert all(expected_texts)
    assert generate_greedily(model, tokenizer, PROMPTS) == expected_texts


def test_generate_command_on_the_checkpoint_matches_the_export(trained_run, expected_texts, capsys):
    result = run_cli_json(capsys, "generate", "--model-dir", trained_run, *GENERATE_ARGUMENTS)
    assert result["text"] == expected_texts[0]


def test_generate_script_prints_the_greedy_text(export_directory, expected_texts):
    script = ROOT / "tools/hf_laoyao_moe/generate_laoyao_hf.py"
    result = run_process(
        sys.executable, script, "--model-dir", export_directory, "--device", "cpu", *GENERATE_ARGUMENTS
    )
    assert result.stdout == expected_texts[0] + "\n"


def test_sampled_text_is_determined_by_the_seed(export_directory, capsys):
    def sample_text(seed):
        arguments = ["--model-dir", export_directory, *GENERATE_ARGUMENTS, "--temperature", 1, "--seed", seed]
        return run_cli_json(capsys, "generate", *arguments)["text"]

    text = sample_text(seed=1)
    assert sample_text(seed=1) == text
    assert sample_text(seed=2) != text


def test_fine_tuned_model_loads_as_qwen2_moe(export_directory, tmp_path):
    model = LaoyaoMoeForCausalLM.from_pretrained(export_directory, dtype=torch.float32).train()
    input_ids = torch.arange(40)[None]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(input_ids, labels=input_ids, output_router_logits=True).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert all(parameter.grad is not None for parameter in model.parameters())

    model.eval().save_pretrained(tmp_path)
    qwen_model, loading_info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not loading_info["missing_keys"]
    torch.testing.assert_close(qwen_model(input_ids).logits, model(input_ids).logits, atol=1e-4, rtol=0)
