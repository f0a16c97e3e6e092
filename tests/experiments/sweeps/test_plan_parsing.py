"""Parsing of a sweep's TOML file and flags."""

import re
from pathlib import Path

import pytest

from flatstep import InputError
from flatstep.experiments.sweeps.parsing import parse_plan, read_plan_file
from flatstep.experiments.sweeps.spec import Range

PLAN_TEXT = """
epochs = 5
batch-size = 64
rho = { low = 0.01, high = 1 }
lr = [0.1, 0.3]

[methods.sgd]

[methods."SAM, cosine"]
method = "sam"
schedule = "cosine"
trials = 7
"""


def parse_text(text, flags=None, encoding="utf-8"):
    Path("sweep.toml").write_bytes(text.encode(encoding))
    return parse_plan(read_plan_file(Path("sweep.toml")), flags)


def test_shared_option_applies_only_to_methods_that_accept_it():
    sgd, sam = parse_text(PLAN_TEXT)
    assert (sgd.grid_points, sgd.seeds) == ([{"lr": 0.1}, {"lr": 0.3}], [0, 1, 2])
    assert (sam.name, sam.trial_count, sam.axes["rho"]) == (
        "SAM, cosine",
        7,
        Range(0.01, 1, log=True),
    )
    assert sam.fixed_settings == {
        "epochs": 5,
        "batch_size": 64,
        "method": "sam",
        "schedule": "cosine",
    }


def test_auto_applies_only_to_cssam_loss():
    specs = parse_plan({}, {"method": "cssam-loss,sgd", "auto": True})
    assert [spec.build_settings({}, 0).auto for spec in specs] == [True, False]


def test_windows_file_and_flags_parse_identically():
    assert parse_text(PLAN_TEXT.replace("\n", "\r\n"), encoding="utf-8-sig") == parse_text(
        PLAN_TEXT
    )
    flags = {"epochs": "5", "batch_size": "64", "rho": "0.01:1", "lr": "0.1, 0.3"}
    assert parse_text(PLAN_TEXT[PLAN_TEXT.index("[methods") :], flags) == parse_text(PLAN_TEXT)
    assert parse_text(PLAN_TEXT, {"epochs": "9", "seed": "5"})[1].build_settings({}, 5).epochs == 9


def test_paper_grids_have_published_sizes():
    methods = "sam,usam,cssam-gradient,cssam-loss"
    specs = parse_plan({}, {"method": methods, "grid": "paper", "seed": "3107,3407"})
    assert [spec.trial_count for spec in specs] == [16, 16, 36, 36]
    assert specs[3].axes == {"rho": [0.3, 1, 3], "lr": [0.3, 1, 3], "h1": [1, 3, 10, 30]}
    assert (specs[2].fixed_settings["l1"], specs[0].seeds) == (1, [3107, 3407])
    assert parse_plan({"grid": "paper", "h1": 10})[0].trial_count == 9


def test_directory_names_are_unique_and_portable():
    names = [
        "..",
        "../x",
        "a/b",
        "a b",
        "A B",
        "a-b",
        "猫",
        "",
        "optuna.db",
        "report.html",
        "x" * 300,
    ]
    directories = [
        spec.directory_name
        for spec in parse_plan({"methods": {name: {"method": "sgd"} for name in names}})
    ]
    assert len(set(directories)) == len(names)
    assert all(
        re.fullmatch(r"[a-z0-9][a-z0-9-]{0,99}", str(directory)) for directory in directories
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "epoch: unknown key. Did you mean epochs? The keys are"),
        ("[methods.sam]\nrh = 1", "methods.sam.rh: unknown key. Did you mean rho?"),
        ("lr = [0.1, -1]", "lr: --lr must be a number in (0, 1e38)"),
        ("lr = true", "not True"),
        ("lr = [[1]]", "lr: --lr must be a number"),
        ("lr = []", "lr: the list is empty"),
        ("epochs = 2.5", "an integer"),
        ("model = 3", "model: --model must be a string"),
        ('method = "adam"', "must be one of ('cssam-loss',"),
        ("rho = {min = 1, max = 2}", "rho: a range is low:high, or {low = 0.01"),
        ("rho = {low = 2, high = 1}", "with low < high"),
        ("rho = {low = 0, high = 1, log = true}", "only if low > 0"),
        ("schedule = {low = 1, high = 2}", "only numeric settings accept a range"),
        ('grid = "all"', 'grid: must be "paper"'),
        ('grid = "paper"\nmethod = "asam"', "a grid only for sam, usam"),
        ('method = "sgd"\nrho = [1, 2]', "rho: none of the selected methods accepts this option"),
        ("[methods.sgd]\nrho = 1", "methods.sgd: --rho has no effect with --method sgd"),
        ("[methods.mine]\nrho = 1", "methods.mine: method must be exactly one of cssam-loss"),
        ('methods = ["sam"]', "methods: use one table per method"),
        ("h0 = [0, 1]\nh1 = [0, 1, 2]", "must not both be 0"),
        ("label_noise = [0, 0.2]", "defines the task"),
        ("lr = [1, 2]\ntrials = 9", "a grid runs all its points"),
        ("seed = [1, 2]\nrepeats = 3", "seed has 2 values"),
        ("workers = 2", "Pass it as --workers"),
        ("batch-size = 1\nbatch_size = 2", "specified twice"),
        (f"lr = {list(range(1, 200))}\nrho = {list(range(200))}", "the limit is 10,000"),
        ("", "sweep.toml is empty"),
        ("lr = 0,1", "line 1"),
        ("method = sam", 'Example values: "sam"'),
        ("[friendly-sam]\nrho = 1", "as in [methods.sam]"),
        ("[method.sam]\nrho = 1", "as in [methods.sam]"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_plan_error_names_key_and_constraint(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_text(text)


def test_list_flag_accepts_brackets_but_not_spaces():
    assert parse_plan({}, {"lr": "[0.1,0.3]"})[0].axes == {"lr": [0.1, 0.3]}
    with pytest.raises(InputError, match="commas and no spaces"):
        read_plan_file(Path("0.3"))
