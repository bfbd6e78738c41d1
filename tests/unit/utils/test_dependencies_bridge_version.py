"""The check of Megatron-Bridge's version."""

import pytest

from laoyao.errors import UserError
from laoyao.utils import dependencies


def test_ensure_bridge_rejects_an_unsupported_version(monkeypatch):
    monkeypatch.setattr(dependencies, "_get_package_version", lambda _package: "0.9.0")
    with pytest.raises(UserError, match=r"0\.9\.0 is installed, but laoyao supports 0\.5 to 0\.8"):
        dependencies.ensure_bridge.__wrapped__()
