"""Cluster files and stub commands for the launcher tests."""

import json

from laoyao.config.cluster import STAGES

# A valid file name with shell and SLURM metacharacters. If a script fails to quote it, the file INJECTED_FILE appears.
INJECTED_FILE = "injected"
METACHARACTER_NAME = f'it\'s a "run" $(touch {INJECTED_FILE}) `touch {INJECTED_FILE}` ; #%j 模型'


def write_cluster_file(directory, *toml_lines, **settings):
    """Write a cluster file that requests one CPU for each stage, and return its path."""
    settings = {"data_root": str(directory / METACHARACTER_NAME), "warning_seconds": 20} | settings
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    lines += [f"{stage}.cpus = 1" for stage in STAGES]
    lines += toml_lines
    path = directory / "cluster.toml"
    path.write_text("\n".join(lines))
    return path


def write_python_stub(directory, bash_code):
    """Write a bash script for a cluster's `python` setting, which avoids a trainer's startup time. Return its path."""
    path = directory / "python"
    path.write_text(f"#!/bin/bash\n{bash_code}\n")
    path.chmod(0o755)
    return str(path)
