"""Loading configuration files and overrides, and the errors for invalid ones."""

import pytest
from helpers.support import ROOT, run_cli_error

from laoyao.config import load_recipe
from laoyao.errors import UserError


def test_config_file_accepts_byte_order_mark_crlf_and_mixed_case(tmp_path):
    path = tmp_path / "windows.toml"
    path.write_bytes('\ufeffExtends = "Tiny"\r\n\r\nPRECISION = "BF16"\r\n[Optimizer]\r\nLR = 0.002\r\n'.encode())
    assert load_recipe(str(path)) == load_recipe("tiny", ["precision=bf16", "optimizer.lr=2e-3"])


def test_config_file_cannot_extend_itself(tmp_path):
    path = tmp_path / "cycle.toml"
    path.write_text('extends = "cycle.toml"')
    with pytest.raises(UserError, match="extends itself"):
        load_recipe(str(path))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["tiny", "seq_lenght=5"], "unknown key 'seq_lenght'; did you mean 'seq_length'?"),
        (["tiny", "lr=5"], "optimizer.lr"),
        (["tinny"], "did you mean 'tiny'?"),
        (["tiny", "micro_batch_size=many"], "micro_batch_size = 'many'"),
        (["tiny", "optimizer.lr=nan"], "finite"),
        ([ROOT / "training/recipes/tinyy.toml"], f"did you mean '{ROOT}/training/recipes/tiny.toml'?"),
        (["--gpu", "H10"], "no GPU is named 'H10'"),
    ],
)
def test_invalid_argument_fails_with_a_one_line_error(arguments, expected_message):
    assert expected_message in run_cli_error("plan", *arguments)
