"""`laoyao drill`."""

import json

from helpers.support import run_cli


def test_killed_run_has_the_losses_of_an_uninterrupted_run():
    result = json.loads(run_cli("drill", "--kills", 3, "--json").stdout)
    assert result["equal"]
    assert result["kills"]["a save"] == 2
