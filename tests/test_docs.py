"""Checks the examples and the links in the README and the docs.

`zensical build --strict` checks the anchors of links between pages under docs/.
"""

import re
import shlex
from pathlib import Path

import pytest
from support.forks import run_module
from support.pages import REPOSITORY_ROOT, extract_code_blocks

import flatstep
from flatstep.cli import app

PAGE_PATHS = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]
# The code on these pages uses the reader's model and data, which tests/examples supplies.
FRAGMENT_PAGE_NAMES = ("migration.md", "recipes.md")


def read_code_blocks(language, page_paths=PAGE_PATHS):
    return extract_code_blocks(language, "".join(path.read_text("utf-8") for path in page_paths))


@pytest.mark.parametrize(
    "page_path",
    [
        path
        for path in PAGE_PATHS
        if path.name not in FRAGMENT_PAGE_NAMES and read_code_blocks("python", [path])
    ],
    ids=lambda path: path.name,
)
def test_python_examples_run_in_page_order(page_path):
    Path("example.py").write_text("\n".join(read_code_blocks("python", [page_path])), "utf-8")
    process = run_module("example")
    assert process.returncode == 0, process.stderr


def test_command_examples_parse():
    commands = re.findall(
        r"flatstep ((?:train|predict|probe|sweep|report|reproduce).*)",
        "".join(read_code_blocks("sh")),
    )
    assert commands
    for command in commands:
        app.parse_args(shlex.split(command, comments=True), exit_on_error=False)


def test_relative_link_targets_exist():
    for page_path in PAGE_PATHS:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page_path.read_text("utf-8")):
            assert (page_path.parent / target).exists(), f"{page_path.name}: {target} is missing"


def test_sweep_file_examples_produce_best_trial():
    sweep_files = read_code_blocks("toml")
    assert sweep_files
    for index, content in enumerate(sweep_files):
        Path("sweep.toml").write_text(content, "utf-8")
        assert all(manifest.winner for manifest in flatstep.sweep("sweep.toml", str(index)))
