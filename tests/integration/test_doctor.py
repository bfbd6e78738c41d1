"""`laoyao doctor`. tests/container covers a machine that passes every check."""

from helpers.support import run_cli_json


def test_doctor_reports_each_check_and_fails_for_an_invalid_rank_count(data_directory, capsys):
    results = run_cli_json(capsys, "doctor", "tiny", "--data", data_directory, "--nproc", 3, status=1)
    states = {name: results[name]["state"] for name in ("GPUs", "versions", "data", "training")}
    assert states == {"GPUs": "warning", "versions": "ok", "data": "ok", "training": "failed"}
