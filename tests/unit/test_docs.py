"""The manual lists every command, option and setting, and its links resolve."""

import re
from pathlib import Path

import pytest
import typer

from plantlab.cli import app
from plantmodels.networks.registry import NETWORKS, get_config_class
from tasks.config.merge import SECTION_CLASSES
from tasks.config.parsing import get_field_names

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")])
COMMAND_ROW_PATTERN = r"(?m)^\| `([a-z ]+?)(?: [A-Z\[].*?)?` \|(.*?)\|"
RELATIVE_LINK_PATTERN = r"\]\(([\w/.]*)#?([\w-]*)\)"


def collect_options_by_command(group, prefix=""):
    options_by_command = {}
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            options_by_command |= collect_options_by_command(command, f"{name} ")
        else:
            flags = {flag for parameter in command.params for flag in parameter.opts}
            options_by_command[prefix + name] = {flag for flag in flags if flag.startswith("--")}
    return options_by_command


def collect_anchors(page_path):
    headings = re.findall(r"(?m)^#+ (.*)", page_path.read_text().lower())
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_every_command_and_option_is_documented():
    rows = re.findall(COMMAND_ROW_PATTERN, (DOCS_DIRECTORY / "commands.md").read_text())
    documented = {name: set(re.findall(r"--[\w-]+", options)) for name, options in rows}
    del documented["plantlab"]  # the header row
    assert documented == collect_options_by_command(typer.main.get_command(app))


def test_every_setting_is_documented():
    text = (DOCS_DIRECTORY / "settings.md").read_text()
    keys = get_field_names(*SECTION_CLASSES.values(), *map(get_config_class, NETWORKS))
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(page_path):
    broken_links = []
    for relative_path, anchor in re.findall(RELATIVE_LINK_PATTERN, page_path.read_text()):
        target_path = page_path.parent / relative_path if relative_path else page_path
        if not target_path.is_file() or (anchor and anchor not in collect_anchors(target_path)):
            broken_links.append(f"{relative_path}#{anchor}")
    assert broken_links == []
