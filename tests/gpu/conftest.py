"""Makes the package `gpu_check` importable."""

import sys

from helpers.support import ROOT

sys.path.append(str(ROOT / "tools"))
