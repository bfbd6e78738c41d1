"""Re-executes the main script with the checkout's Python if the current interpreter cannot import laoyao."""

import importlib.util
import os
import sys
from pathlib import Path

VENV_DIRECTORY = Path(__file__).resolve().parents[1] / ".venv"
VENV_PYTHON = VENV_DIRECTORY / "bin/python"

if importlib.util.find_spec("laoyao") is None:
    if not VENV_PYTHON.exists() or Path(sys.prefix) == VENV_DIRECTORY:
        sys.exit(f"Error: laoyao is not installed; run: bash {VENV_DIRECTORY.parent / 'scripts/setup.sh'}")
    os.execv(str(VENV_PYTHON), [str(VENV_PYTHON), sys.modules["__main__"].__file__, *sys.argv[1:]])
