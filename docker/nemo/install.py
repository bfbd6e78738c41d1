"""Installs Laoyao into the NeMo image without changing its torch, NumPy, Transformer Engine, Megatron or CUDA."""

import argparse
import importlib.metadata
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[2]
# The image provides these packages and Megatron's dependencies, so pip must neither resolve nor replace them.
PROTECTED_PACKAGE_PATTERN = re.compile(
    r"torch$|numpy$|triton|transformers$|transformer-engine|megatron-|nvidia-(?!ml-py|cutlass)"
)
# These treat Transformer Engine's causal window, (-1, 0), as empty, so attention silently returns zeros.
FAULTY_FLASH_ATTN_BETAS = range(30, 43)


def get_flash_attn_requirement(cuda_version):
    """Return the pip requirement for flash-attn 4, with the extra that CUDA 13 needs.

    All its releases are betas. The lower bound is the beta that Transformer Engine 2.16 specifies.
    """
    extra = "[cu13]" if cuda_version.startswith("13") else ""
    exclusions = ",".join(f"!=4.0.0b{number}" for number in FAULTY_FLASH_ATTN_BETAS)
    return f"flash-attn-4{extra}>=4.0.0b11,{exclusions}"


def make_megatron_usable_without_root():
    """Fix the permissions of NeMo 26.06's editable Megatron installations, whose directories only root can enter."""
    for name in ("megatron-bridge", "megatron-core"):
        origin = json.loads(importlib.metadata.distribution(name).read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            source_directory = Path(urlsplit(origin["url"]).path)
            precompile_sources(source_directory)
            make_world_readable(source_directory)


def precompile_sources(source_directory):
    """Build Megatron's dataset extension and the bytecode now, because other users cannot write them at startup."""
    datasets_directory = source_directory / "megatron/core/datasets"
    if (datasets_directory / "Makefile").exists() and not any(datasets_directory.glob("helpers_cpp*.so")):
        subprocess.run(["make", "-C", datasets_directory], check=True)
    package_directories = [*source_directory.glob("megatron"), *source_directory.glob("src")]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", *package_directories])


def make_world_readable(directory):
    """Run chmod only on the unreadable paths, because each changed file is copied into the new image layer."""
    is_unreadable = ["(", "-type", "d", "!", "-perm", "-a+rx", "-o", "-type", "f", "!", "-perm", "-a+r", ")"]
    subprocess.run(["find", directory, *is_unreadable, "-exec", "chmod", "a+rX", "{}", "+"], check=True)


def get_protected_versions():
    """Return the version of each installed package that matches `PROTECTED_PACKAGE_PATTERN`."""
    distributions = importlib.metadata.distributions()
    names = {re.sub(r"[_.]", "-", (distribution.name or "").lower()) for distribution in distributions}
    return {name: importlib.metadata.version(name) for name in sorted(names) if PROTECTED_PACKAGE_PATTERN.match(name)}


def list_requirements(with_flash_attn):
    """Return Laoyao's requirements, except for the protected packages."""
    requirements = []
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        package_name = re.split(r"[<>=\[]", requirement)[0]
        if not PROTECTED_PACKAGE_PATTERN.match(package_name):
            requirements.append(requirement)
    if with_flash_attn:
        import torch

        requirements.append(get_flash_attn_requirement(torch.version.cuda or ""))
    return requirements


def run_pip_install(*arguments):
    """Run `pip install`, and exit if it fails."""
    result = subprocess.run([sys.executable, "-m", "pip", "install", "--no-cache-dir", *arguments])
    if result.returncode != 0:
        sys.exit("Error: pip could not install these packages without replacing packages of the base image")


def check_bridge_version():
    """Return 0 if the installed Laoyao supports the image's Bridge. Only a new interpreter can import that Laoyao."""
    program = (
        "from laoyao.errors import UserError\n"
        "from laoyao.utils.dependencies import ensure_bridge\n"
        "try: ensure_bridge()\n"
        "except UserError as error: exit(f'Error: {error}')"
    )
    return subprocess.run([sys.executable, "-c", program]).returncode


def main():
    """Install Laoyao and its requirements, and verify that the protected packages are unchanged."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flash-attn-4", choices=["0", "1"], default="0")
    arguments = parser.parse_args()

    protected_versions = get_protected_versions()
    if "megatron-bridge" not in protected_versions:
        sys.exit("Error: the base image has no Megatron-Bridge; use a NeMo image of 26.06 or later")
    requirements = list_requirements(with_flash_attn=arguments.flash_attn_4 == "1")
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.writelines(f"{name}=={version}\n" for name, version in protected_versions.items())
        constraints.flush()
        run_pip_install("--constraint", constraints.name, *requirements)
    run_pip_install("--no-deps", str(ROOT))

    current_versions = get_protected_versions()
    replaced_packages = [name for name, version in protected_versions.items() if current_versions.get(name) != version]
    if replaced_packages:
        sys.exit(f"Error: the installation replaced the base image's {', '.join(replaced_packages)}")
    make_megatron_usable_without_root()
    sys.exit(check_bridge_version())


if __name__ == "__main__":
    main()
