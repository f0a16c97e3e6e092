import base64
import csv
import re
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from support.files import generate_pixels, run_command

import flatstep
from flatstep import InputError, Settings, train

SPECIAL_NAME = "=_<script>$^\\input{x}$ | [a](b) & 100% \x1b[2J\n猫"
SANITIZED_NAME = SPECIAL_NAME.replace("\x1b", "?").replace("\n", "?")


class ParsedHTML(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    plan = {"epochs": 2, "repeats": 2, "lr": [0.003, 0.03, 0.2]}
    plan["methods"] = {SPECIAL_NAME: {"method": "sam", "rho": [0.05, 1e30]}}
    directory = tmp_path_factory.mktemp("sweep")
    return directory, flatstep.sweep(plan, directory)[0]


def test_runs_that_differ_only_in_seed_share_one_row():
    settings = Settings(method="sgd", epochs=3)
    results = [train(replace(settings, seed=seed), f"runs/{seed}") for seed in range(3)]
    shutil.copytree("runs/0", "runs/copy")
    train(replace(settings, momentum=0.5), "runs/momentum")
    train(replace(settings, lr=1e9), "runs/diverged")
    train(replace(settings, seed=7), "runs/unfinished").folder.joinpath("result.json").unlink()
    baseline, diverged, momentum = flatstep.report(["runs", "runs/1"])
    accuracies = [result.best_epoch_test_accuracy for result in results]
    expected = (statistics.mean(accuracies), statistics.stdev(accuracies))
    assert (baseline.test_accuracy.mean, baseline.test_accuracy.deviation) == pytest.approx(
        expected
    )
    assert (baseline.seeds, baseline.gradient_evaluations.mean) == (3, 33)
    assert baseline.notes == ["Seed 7 is unfinished after 3 epochs, and is excluded."]
    assert (momentum.settings, momentum.test_accuracy.deviation) == ("lr 0.1, momentum 0.5", None)
    assert (diverged.test_accuracy, "diverged" in diverged.notes[0]) == (None, True)


def test_datasets_with_same_name_are_separate_tasks():
    for seed in (0, 1):
        Path(str(seed)).mkdir()
        np.savez(f"{seed}/data.npz", x=generate_pixels(40, 4, seed=seed), y=np.arange(40) % 2)
        train(Settings(data=f"{seed}/data.npz", epochs=1, seed=seed), f"{seed}/run")
    assert len({row.task for row in flatstep.report(".")}) == 2


def test_html_page_is_self_contained_and_shows_heat_map(finished_sweep):
    directory, manifest = finished_sweep
    (row,) = flatstep.report(directory)
    assert row.notes == [
        "The best trial is at the search boundary: lr 0.2 is at the high end; "
        "rho 0.05 is at the low end."
    ]
    page = ParsedHTML(Path("report.html").read_text("utf-8"))
    assert SANITIZED_NAME in page.texts
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    (image_url,) = [attrs["src"] for _, attrs in page.tags if "src" in attrs]
    svg = base64.b64decode(image_url.removeprefix("data:image/svg+xml;base64,")).decode()
    assert ("gradient evaluations" in svg, "seconds of training" in svg) == (True, True)
    cell_classes = [attrs["class"] for tag, attrs in page.tags if tag == "td" and "class" in attrs]
    assert cell_classes[:6] == ["finished", "diverged"] * 2 + ["finished best-trial", "diverged"]
    assert f"{manifest.winner.score.validation_accuracy:.1f}" in page.texts


def test_names_are_escaped_in_every_export(finished_sweep):
    completed = run_command("report", finished_sweep[0], "--out", "r.md", "r.tex", "new/r.csv")
    assert (completed.returncode, "\x1b" in completed.stdout) == (0, False)
    rendered = ParsedHTML(MarkdownIt().enable("table").render(Path("r.md").read_text("utf-8")))
    assert f"{SANITIZED_NAME} *" in rendered.texts
    assert [tag for tag, _ in rendered.tags].count("td") == 7 + 10 * (3 + 10)  # and the classes
    with Path("new/r.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert (row["name"], row["seeds"]) == (f"'{SANITIZED_NAME}", "2")
    line = next(line for line in Path("r.tex").read_text("utf-8").splitlines() if "script" in line)
    assert line.startswith(r"=\_$<$script$>$\$\textasciicircum{}\textbackslash{}input\{x\}\$ $|$")
    assert len(re.findall(r"(?<!\\)[&%]", line)) == 6


def test_report_does_not_import_torch(finished_sweep):
    code = "import sys, flatstep; flatstep.report(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, finished_sweep[0]], check=True)


@pytest.mark.parametrize(
    ("directories", "out", "message"),
    [
        (".", "r.html", "contains no run"),
        ("missing", "r.html", "not a directory"),
        (".", "r.pdf", "must end in"),
        ([], "r.md", "at least one"),
    ],
)
def test_invalid_arguments_raise(directories, out, message):
    with pytest.raises(InputError, match=message):
        flatstep.report(directories, out)


def test_symlinks_are_followed_and_unrelated_files_are_ignored():
    result = train(Settings(auto=True, epochs=2), "elsewhere")
    Path("runs/unrelated").mkdir(parents=True)
    Path("runs/unrelated/run.json").write_text("{}")
    Path("runs/link").symlink_to(result.folder.absolute())
    Path("runs/loop").symlink_to(Path("runs").absolute())
    (row,) = flatstep.report("runs", [])
    assert row.settings == "auto on, rho 1, lr 1, h0 1, h1 10"


@pytest.mark.parametrize(
    ("name", "corrupt_text"),
    [
        ("history.csv", lambda text: "".join(text.splitlines(keepends=True)[:-1])),
        ("history.csv", lambda text: text[:-60]),
        ("history.csv", lambda text: ""),
        ("result.json", lambda text: text.replace("status", "state")),
        ("run.json", lambda text: text.replace("settings", "options")),
    ],
)
def test_corrupt_run_file_is_named_in_error(name, corrupt_text):
    path = train(Settings(epochs=2), "run").folder / name
    path.write_text(corrupt_text(path.read_text()))
    with pytest.raises(InputError, match=f"run/{name} is corrupt"):
        flatstep.report("run")
