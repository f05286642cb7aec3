"""The manual's links, paths, settings and commands exist."""

import re
import shlex
from pathlib import Path

import pytest

from upsnet import cli
from upsnet.config.loading import fields

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"  # which also names what was removed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def named(pattern):
    """Return each match in the manual, with the name of its page."""
    found = {(page.name, match) for page in PAGES for match in re.findall(pattern, page.read_text(), re.MULTILINE)}
    assert found
    return sorted(found)


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_paths_in_the_repository_exist():
    paths = named(r"(?<![\w/.])(?:upsnet|tools|tests|examples|experiments|lib)/[\w./]*[\w/]")
    assert [(page, path) for page, path in paths if not (ROOT / path).exists()] == []


def test_settings_exist():
    keys = named(r"(?<![\w/.-])(?:data|model|train|test|tune)\.[a-z_.0-9]*[a-z0-9](?![\w*])")
    files = (".safetensors", ".onnx", ".yaml", ".json", ".txt", ".log", ".kept")
    known = {key.rsplit(".", cut)[0] for key in fields() for cut in (0, 1)}
    assert [(page, key) for page, key in keys if key not in known and not key.endswith(files)] == []


def test_commands_parse():
    for _, line in named(r"^upsnet ((?:.*\\\n)*.*)(?=(?:\n(?!```).*)*\n```$)"):  # inside blocks of code
        words = shlex.split(line.replace("\\\n", ""), comments=True)
        assert cli.parse(words).parser.prog == f"upsnet {words[0]}", line
