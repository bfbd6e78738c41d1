"""docs/settings.md matches the schemas."""

import sys

from helpers.support import ROOT, run_process


def test_settings_page_equals_the_generated_text():
    generated_text = run_process(sys.executable, ROOT / "tools/settings_reference.py").stdout
    assert generated_text == (ROOT / "docs/settings.md").read_text()
