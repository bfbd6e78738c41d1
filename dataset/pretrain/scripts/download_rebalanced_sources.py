#!/usr/bin/env python3
"""`laoyao download`, with the same flags."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parents[3] / "tools" / "checkout_environment.py"))
    from laoyao.cli import run_command

    run_command("download")
