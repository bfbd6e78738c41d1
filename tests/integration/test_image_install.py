"""The Dockerfile and its installation step, without a container engine."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers.support import ROOT, read_losses, run_process

INSTALL_SCRIPT = ROOT / "docker/nemo/install.py"


def find_site_packages(venv_directory):
    """Return the virtual environment's site-packages directory."""
    return next(venv_directory.glob("lib/*/site-packages"))


@pytest.fixture(scope="module")
def image_venv(tmp_path_factory):
    """Laoyao, installed in a virtual environment that inherits pytest's packages as the image inherits NVIDIA's."""
    directory = tmp_path_factory.mktemp("image")
    venv.create(directory, symlinks=True)
    (find_site_packages(directory) / "base.pth").write_text(sysconfig.get_path("purelib"))
    run_process(directory / "bin/python", INSTALL_SCRIPT)
    return directory


@pytest.fixture
def unsupported_bridge(image_venv):
    """Package metadata that reports Megatron-Bridge 0.9.0 in `image_venv`."""
    metadata_directory = find_site_packages(image_venv) / "megatron_bridge-0.9.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: megatron-bridge\nVersion: 0.9.0\n")
    yield
    shutil.rmtree(metadata_directory)


def test_dockerfile_passes_hadolint():
    assert run_process(Path(sys.executable).with_name("hadolint"), ROOT / "docker/nemo/Dockerfile").stdout == ""


@pytest.mark.network
def test_install_adds_the_shipped_configs_and_reuses_torch(image_venv):
    site_packages = find_site_packages(image_venv)
    assert (site_packages / "laoyao/shipped/training/recipes/tiny.toml").exists()
    assert not (site_packages / "torch").exists()


@pytest.mark.network
def test_installed_package_runs_the_demo(image_venv, tmp_path):
    output = run_process(image_venv / "bin/laoyao", "demo", "--steps", 30, cwd=tmp_path).stdout
    losses = read_losses(tmp_path / "laoyao-demo/run")
    assert len(losses) == 30
    assert losses[-1] < losses[0] - 1
    assert f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}" in output
    assert "overall" in output


@pytest.mark.network
def test_install_rejects_an_unsupported_bridge(image_venv, unsupported_bridge):
    result = run_process(image_venv / "bin/python", INSTALL_SCRIPT, status=1)
    assert "Bridge 0.9.0 is installed, but laoyao supports" in result.stderr
