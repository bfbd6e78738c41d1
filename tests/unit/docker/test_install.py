"""The requirements that docker/nemo/install.py passes to pip."""

import runpy

from helpers.support import ROOT
from packaging.requirements import Requirement


def test_flash_attn_requirement_excludes_the_betas_that_return_zeros():
    get_requirement = runpy.run_path(ROOT / "docker/nemo/install.py")["get_flash_attn_requirement"]
    specifier = Requirement(get_requirement("13.0")).specifier
    allowed = [beta for beta in (11, 29, 30, 33, 40, 44) if specifier.contains(f"4.0.0b{beta}", prereleases=True)]
    assert allowed == [11, 29, 44]
