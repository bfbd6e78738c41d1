#!/usr/bin/env python3
"""Runs `laoyao export` with the given arguments."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "checkout_environment.py"))
    from laoyao.cli import run_command

    run_command("export")
