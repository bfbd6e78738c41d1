from pathlib import Path

import pytest

from laoyao.errors import UserError
from laoyao.inference.source import ModelKind, resolve_model_source


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run/checkpoints/iter_0000001/run_config.yaml", "export/laoyao_export.json", "gpt2/config.json"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("model_name", "expected_kind"),
    [
        ("run", ModelKind.CHECKPOINT),
        ("run/checkpoints", ModelKind.CHECKPOINT),
        ("run/checkpoints/iter_0000001", ModelKind.CHECKPOINT),
        ("export", ModelKind.EXPORT),
        ("gpt2", ModelKind.LOCAL_MODEL),
        ("gpt2/config.json", ModelKind.LOCAL_MODEL),
        ("missing/nested/model", ModelKind.LOCAL_MODEL),
        ("/missing", ModelKind.LOCAL_MODEL),
        ("owner/model", ModelKind.HUB_MODEL),
    ],
)
def test_model_name_is_classified(model_name, expected_kind):
    assert resolve_model_source(model_name).kind is expected_kind


def test_model_directory_requires_a_config():
    resolve_model_source("gpt2").require_model_directory()
    with pytest.raises(UserError, match=r"config\.json"):
        resolve_model_source("export").require_model_directory()
