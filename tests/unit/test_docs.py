"""The documentation's commands parse, its example files load, and its links resolve."""

import re
import shlex

import pytest
import typer
from helpers.support import ROOT

from laoyao.cli import app
from laoyao.config import load_recipe
from laoyao.config.cluster import load_cluster
from laoyao.config.sweep import load_sweep

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[a-z]*/README.md")])


def list_code_blocks(page, language):
    """Return the text of each fenced code block in `language`."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def list_laoyao_commands(page):
    """Return the arguments of each `laoyao` command in the page's bash blocks."""
    commands = []
    for block in list_code_blocks(page, "bash"):
        for line in block.replace("\\\n", "").splitlines():
            tokens = shlex.split(line, comments=True)
            if tokens and tokens[0] == "laoyao":
                commands.append(tokens[1:])
    return commands


def list_anchors(page):
    """Return the anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_documented_commands_parse():
    commands = [arguments for page in PAGES for arguments in list_laoyao_commands(page)]
    assert len(commands) > 25
    root_command = typer.main.get_command(app)
    for arguments in commands:
        command = root_command
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("laoyao", arguments)


def test_documented_scripts_exist():
    pattern = re.compile(r"\b(?:scripts|tools)/[\w/]+\.(?:sh|py)")
    scripts = {script for page in PAGES for script in pattern.findall(page.read_text())}
    assert scripts
    assert [script for script in scripts if not (ROOT / script).exists()] == []


@pytest.mark.parametrize(
    ("page_name", "load_config"),
    [("settings", load_recipe), ("clusters", load_cluster), ("sweeps", lambda name: load_sweep(name, {}))],
)
def test_documented_config_file_loads(page_name, load_config, tmp_path):
    (example,) = list_code_blocks(ROOT / "docs" / f"{page_name}.md", "toml")
    (tmp_path / "example.toml").write_text(example)
    (tmp_path / "my-mix.toml").write_text("categories.code = 1")
    assert load_config(str(tmp_path / "example.toml")).to_toml()


def test_documented_links_resolve():
    for page in PAGES:
        for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / relative_path if relative_path else page
            assert target.exists(), (page, relative_path)
            if anchor:
                assert anchor in list_anchors(target), page
