"""The log of a rank whose request is rejected under torchrun or `laoyao.api`."""

import pytest

from laoyao.errors import UserError
from laoyao.train import worker
from laoyao.train.prepare import TrainRequest
from laoyao.utils.logging import logger


@pytest.fixture(autouse=True)
def reject_every_request(monkeypatch):
    def set_up_rank_without_megatron(run, _request):
        with worker._capture_output(run):
            logger.info("planning")
            raise UserError("rejected")

    monkeypatch.setattr(worker, "_set_up_rank", set_up_rank_without_megatron)


def test_rejected_request_creates_no_log(tmp_path):
    with pytest.raises(UserError, match="rejected"):
        worker.join_job(TrainRequest(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_rejected_request_preserves_an_existing_log(tmp_path):
    log_path = tmp_path / "logs/rank0.log"
    log_path.parent.mkdir()
    log_path.write_text("earlier attempt\n")
    with pytest.raises(UserError, match="rejected"):
        worker.join_job(TrainRequest(tmp_path))
    assert log_path.read_text() == "earlier attempt\n"
