import os

import pytest

from laoyao.serve.lifecycle import find_server_port, register_server
from laoyao.utils.files import write_record

PORT = 5001  # only a part of the PID file's name: nothing listens


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LAOYAO_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_port_is_found_only_while_the_server_is_registered():
    with register_server(PORT):
        assert find_server_port(os.getpid()) == PORT
        assert find_server_port(os.getpid() + 1) is None
    assert find_server_port(os.getpid()) is None


def test_pid_file_of_an_earlier_process_with_the_same_pid_is_ignored(cache_directory):
    with register_server(PORT):
        (pid_file,) = cache_directory.iterdir()
        write_record(pid_file, {"pid": os.getpid(), "started": 0.0})
        assert find_server_port(os.getpid()) is None
