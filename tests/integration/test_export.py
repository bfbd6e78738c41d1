"""`laoyao export`: the conversion, the parity check, and the validation of checkpoints."""

import json
import os
import pickle
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from helpers.support import RELEASES, ROOT, SHARED, needs_shared, run_cli_error, run_cli_json, run_process
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from laoyao.checkpoint.directory import find_checkpoint
from laoyao.checkpoint.reader import EMBEDDING, CheckpointReader
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.tokenizer_check import PROBE_TEXTS
from laoyao.errors import UserError
from laoyao.export import convert, parity_check
from laoyao.export.writer import export_checkpoint

# The shape of the model in `trained_run`.
HIDDEN_SIZE = 96
HEAD_DIM = 16
QUERY_GROUP_COUNT = 2
EXPERT_COUNT = 12


@pytest.fixture(scope="module")
def reader(trained_run):
    return CheckpointReader(find_checkpoint(trained_run))


@pytest.fixture(scope="module")
def megatron_outputs(reader):
    """Computed as in a rank of a job, which the subprocess must not try to join."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", "1")
        return parity_check.compute_megatron_outputs(reader, convert.resolve_tokenizer(reader, None), reader.dtype)


def run_failing_export(source, output_directory, *arguments):
    return run_cli_error("export", "--checkpoint-dir", source, "--output-dir", output_directory, *arguments)


def test_export_records_its_parity_check(export_directory):
    provenance = json.loads((export_directory / "laoyao_export.json").read_text())
    assert provenance["proof"]["max_logit_difference"] < 1e-4
    assert "fp32 logits within" in (export_directory / "README.md").read_text()


def test_export_loads_as_qwen2_moe_with_megatrons_logits(export_directory, megatron_outputs):
    model = AutoModelForCausalLM.from_pretrained(export_directory, dtype=torch.float32)
    assert type(model).__name__ == "Qwen2MoeForCausalLM"
    assert model.config.rope_parameters["rope_theta"] == 500000
    assert model.config.rms_norm_eps == 1e-3
    logits = model(megatron_outputs.input_ids).logits[0]
    torch.testing.assert_close(logits, megatron_outputs.logits, atol=1e-4, rtol=0)


def test_exported_tokenizer_encodes_as_in_training(export_directory, input_directory):
    training_tokenizer = Tokenizer(input_directory / "tokenizer").hf_tokenizer
    expected_ids = [training_tokenizer.encode(text).ids for text in PROBE_TEXTS]
    assert AutoTokenizer.from_pretrained(export_directory)(PROBE_TEXTS).input_ids == expected_ids


def test_checkpoint_reader_matches_megatrons_loader(reader):
    from laoyao.bridge.model import build_model, create_inference_recipe, gather_full_tensors

    model = build_model(create_inference_recipe(reader, "stock", "fp32"))
    from megatron.core import dist_checkpointing, parallel_state  # importable only after laoyao.bridge

    sharded_state = model.sharded_state_dict(metadata={"dp_cp_group": parallel_state.get_data_parallel_group(True)})
    sharded_weights = {key: value for key, value in sharded_state.items() if "_extra_state" not in key}
    state_dict = dist_checkpointing.load(sharded_weights, str(reader.checkpoint.path))
    missing_keys = model.load_state_dict(state_dict, strict=False).missing_keys
    assert [key for key in missing_keys if "_extra_state" not in key] == []

    actual_tensors = {name: reader.read_tensor(name).float() for name in reader.tensor_shapes}
    torch.testing.assert_close(gather_full_tensors(model), actual_tensors)


def swap_tensors(tensors, first_name, second_name):
    tensors[first_name], tensors[second_name] = tensors[second_name], tensors[first_name]


def swap_gate_and_up(tensors, _config):
    for expert_index in range(EXPERT_COUNT):
        prefix = f"model.layers.1.mlp.experts.{expert_index}"
        swap_tensors(tensors, f"{prefix}.gate_proj.weight", f"{prefix}.up_proj.weight")


def interleave_rope(tensors, _config):
    for projection in ("q_proj", "k_proj"):
        name = f"model.layers.2.self_attn.{projection}.weight"
        head_halves = tensors[name].view(-1, 2, HEAD_DIM // 2, HIDDEN_SIZE)
        tensors[name] = head_halves.transpose(1, 2).reshape(-1, HIDDEN_SIZE)


def split_qkv_without_groups(tensors, _config):
    names = [f"model.layers.0.self_attn.{projection}.weight" for projection in ("q_proj", "k_proj", "v_proj")]
    grouped_weights = [tensors[name].view(QUERY_GROUP_COUNT, -1, HIDDEN_SIZE) for name in names]
    megatron_qkv = torch.cat(grouped_weights, dim=1).flatten(0, 1)
    row_counts = [len(tensors[name]) for name in names]
    tensors.update(zip(names, megatron_qkv.split(row_counts), strict=True))


def sort_experts_lexicographically(tensors, _config):
    prefix = "model.layers.3.mlp.experts"
    swap_tensors(tensors, f"{prefix}.2.down_proj.weight", f"{prefix}.10.down_proj.weight")


def use_default_norm_epsilon(_tensors, config):
    config["rms_norm_eps"] = 1e-5


def use_default_rope_base(_tensors, config):
    config["rope_theta"] = 10000


@pytest.mark.parametrize(
    ("inject_error", "expected_layer_index"),
    [
        (swap_gate_and_up, 1),
        (interleave_rope, 2),
        (split_qkv_without_groups, 0),
        (sort_experts_lexicographically, 3),
        (use_default_norm_epsilon, 0),
        (use_default_rope_base, 0),
    ],
)
def test_parity_check_names_the_first_wrong_layer(
    inject_error, expected_layer_index, export_directory, megatron_outputs, tmp_path
):
    tensors = load_file(export_directory / "model.safetensors")
    config = json.loads((export_directory / "config.json").read_text())
    inject_error(tensors, config)

    modified_directory = shutil.copytree(export_directory, tmp_path / "modified")
    unshared_tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(unshared_tensors, modified_directory / "model.safetensors", {"format": "pt"})
    (modified_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"first differs from Megatron's model in layer {expected_layer_index},"):
        parity_check.check_parity(modified_directory, megatron_outputs)


def test_failed_parity_check_writes_nothing(trained_run, megatron_outputs, tmp_path, monkeypatch):
    def split_in_wrong_order(fc1_weight):
        up_weight, gate_weight = fc1_weight.chunk(2)
        return {"gate_proj.weight": gate_weight, "up_proj.weight": up_weight}

    monkeypatch.setattr(parity_check, "compute_megatron_outputs", lambda *_: megatron_outputs)
    monkeypatch.setattr(convert, "split_gate_and_up", split_in_wrong_order)
    assert "in layer 0" in run_failing_export(trained_run, tmp_path / "export")
    assert list(tmp_path.iterdir()) == []


def write_modified_checkpoint(reader, parent_directory, tensor_overrides=None, config_overrides=None):
    """Write a copy of the checkpoint with the overrides. A tensor override of None removes the tensor."""
    directory = parent_directory / "iter_0000001"
    tensors = {name: reader.read_tensor(name) for name in reader.tensor_shapes} | (tensor_overrides or {})
    state_dict = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    dcp.save(state_dict, checkpoint_id=directory, no_dist=True)
    (directory / "run_config.yaml").write_text(yaml.safe_dump({"model": reader.provider | (config_overrides or {})}))
    shutil.copytree(reader.checkpoint.path / "tokenizer", directory / "tokenizer")
    return directory


@pytest.mark.parametrize(
    ("tensor_overrides", "config_overrides", "expected_message"),
    [
        (
            {"decoder.layers.0.mlp.linear_fc1.bias": torch.ones(3)},
            {},
            "has the tensor decoder.layers.0.mlp.linear_fc1.bias",
        ),
        ({"decoder.layers.3.mlp.router.weight": None}, {}, "lacks the tensor decoder.layers.3.mlp.router.weight"),
        ({"decoder.final_layernorm.weight": torch.full([HIDDEN_SIZE], torch.nan)}, {}, "not finite"),
        ({}, {"kv_channels": 16, "num_query_groups": 3}, "linear_qkv.weight has the size"),
        ({}, {"rotary_interleaved": True}, "rotary_interleaved = True"),
        ({}, {"layernorm_zero_centered_gamma": True}, "layernorm_zero_centered_gamma = True"),
        ({}, {"activation_func": {"_target_": "torch.nn.functional.gelu"}}, "gelu"),
    ],
)
def test_unsupported_checkpoint_is_rejected_with_the_cause(
    tensor_overrides, config_overrides, expected_message, reader, tmp_path
):
    source = write_modified_checkpoint(reader, tmp_path, tensor_overrides, config_overrides)
    assert expected_message in run_failing_export(source, tmp_path / "export", "--no-proof")


def test_export_omits_vocabulary_padding_and_extra_state(reader, tmp_path, capsys):
    embedding = reader.read_tensor(EMBEDDING)
    padded_embedding = torch.cat([embedding, 100 * embedding[:24]])
    tensor_overrides = {EMBEDDING: padded_embedding, "decoder.x._extra_state": torch.ones(1)}
    source = write_modified_checkpoint(reader, tmp_path, tensor_overrides)
    export_checkpoint(source, tmp_path / "export", run_parity_check=False)
    assert torch.equal(load_file(tmp_path / "export/model.safetensors")["model.embed_tokens.weight"], embedding)
    assert run_cli_json(capsys, "inspect", source)["shape"]["vocab_size"] == len(padded_embedding)


def test_export_executes_no_code_from_a_checkpoint(reader, tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesMarkerWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    source = write_modified_checkpoint(reader, tmp_path)
    (source / ".metadata").write_bytes(pickle.dumps(CreatesMarkerWhenUnpickled()))
    assert "mkdir, which no checkpoint needs" in run_failing_export(source, tmp_path / "export")
    (source / "run_config.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{marker_path}']")
    assert "not plain YAML" in run_failing_export(source, tmp_path / "export")
    assert not marker_path.exists()


def test_export_replaces_only_an_unmodified_export(trained_run, tmp_path):
    output_directory = tmp_path / "export"
    export_checkpoint(trained_run, output_directory, dtype_name="bfloat16", run_parity_check=False)
    export_checkpoint(trained_run, output_directory, dtype_name="FP32", run_parity_check=False)
    assert load_file(output_directory / "model.safetensors")["model.norm.weight"].dtype == torch.float32

    (output_directory / "notes.txt").write_text("added by the user")
    assert "notes.txt is not from an earlier export" in run_failing_export(trained_run, output_directory)


# Loads an export in three ways, with laoyao unimportable, and compares its logits with a reference file.
STANDALONE_LOADING_PROGRAM = """
import sys, torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
sys.modules["laoyao"] = None
export_directory, reference_path = sys.argv[1:]
reference = load_file(reference_path)
for options, reference_key in (
    ({}, "logits_dropless"),
    ({"trust_remote_code": True}, "logits_dropless"),
    ({"trust_remote_code": True, "moe_capacity_factor": 1.25}, "logits_capacity_1.25"),
):
    model = AutoModelForCausalLM.from_pretrained(export_directory, dtype=torch.float32, **options)
    logits = model(reference["input_ids"].view(1, -1)).logits
    is_close = bool((logits - reference[reference_key]).abs().max() < 1e-4)
    print(type(model).__name__, is_close, model.config._experts_implementation)
"""


@needs_shared
@pytest.mark.parametrize("release", RELEASES)
def test_bridge_checkpoint_export_matches_megatron_with_and_without_token_dropping(release, tmp_path):
    source = SHARED / "bridge-0.5-checkpoint"
    tokenizer_directory = source / "checkpoints/iter_0000300/tokenizer"
    output_directory = tmp_path / "export"
    environment = release | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    script = ROOT / "tools/hf_laoyao_moe/convert_laoyao_dcp_to_hf.py"
    arguments = ["--checkpoint-dir", source, "--tokenizer-dir", tokenizer_directory, "--output-dir", output_directory]
    run_process(sys.executable, script, *arguments, env=environment)

    reference_path = source / "reference.safetensors"
    result = run_process(
        sys.executable, "-c", STANDALONE_LOADING_PROGRAM, output_directory, reference_path, env=environment
    )
    assert result.stdout.splitlines() == [
        "Qwen2MoeForCausalLM True grouped_mm",
        "LaoyaoMoeForCausalLM True grouped_mm",
        "LaoyaoMoeForCausalLM True grouped_mm",
    ]
