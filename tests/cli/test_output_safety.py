import io
from pathlib import Path

import pytest
from rich.console import Console

from flatstep import InputError, cli
from flatstep.cli import console
from flatstep.experiments.reports.table import HEADERS
from flatstep.experiments.sweeps.storage import parse_storage_url


@pytest.fixture
def run_in_process(capsys, monkeypatch):
    """Return a function that runs a command, and returns its exit status and all its output."""
    monkeypatch.setattr(cli, "configure_allocator", lambda: None)
    logger = cli.logging.getLogger("flatstep")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            cli.main(list(arguments))
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:Secret@host/db",
        "postgresql://user:a b/:@'Secret@host/db",
        "postgresql://host/db?password=Secret",
        "user:Secret@host/db",
    ],
)
@pytest.mark.parametrize(
    "template", ["sweep {}", "sweep --storag={}", "report . --storage={}", "train --data {}", "{}"]
)
def test_error_does_not_contain_password(run_in_process, url, template):
    status, text = run_in_process(*(part.format(url) for part in template.split()))
    assert (status, "Secret" in text) == (2, False)


@pytest.mark.parametrize("password", ["a@Secret", "a@b/Secret", "a@b?Secret"])
def test_password_with_at_sign_raises_before_connecting(password):
    with pytest.raises(InputError, match="write each @ as %40"):
        parse_storage_url(f"postgresql://user:{password}@host/db")
    assert parse_storage_url("postgresql://user@server:a%40b@host/db").password == "a@b"


def test_control_characters_do_not_reach_terminal(run_in_process):
    name = "a\x1b[31m\x07\x9b\r"
    Path("raising_model.py").write_text(
        f"def build():\n    raise KeyError({name!r}) from OSError({name!r})"
    )
    for arguments in (
        ["train", "--epochs", "1", "--out", name],
        ["report", name, "--out", f"{name}.md"],
        ["report", f"{name}/missing"],
        ["train", "--model", "raising_model:build"],
    ):
        _, text = run_in_process(*arguments)
        assert "a?[31m???" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(("interval", "expected_status"), [(7, 0), (1.6, 1)])
def test_skipped_steps_are_reported(run_in_process, interval, expected_status):
    Path(f"skipping_{expected_status}.py").write_text(
        "import itertools, torch\n"
        "CALLS = itertools.count()\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(64, 10)\n"
        "    def forward(self, x):\n"
        f"        is_nan = self.training and next(CALLS) % {interval} < 1\n"
        "        return super().forward(x.flatten(1)) * (torch.nan if is_nan else 1)\n"
    )
    options = f"--model skipping_{expected_status}:Net --method sgd --epochs 2 --out run"
    status, text = run_in_process("train", *options.split())
    assert status == expected_status
    assert ("of 22 steps were skipped" if status else "Skipped 4 steps") in text
    assert ("diverged" if status else "skipped 4 steps") in run_in_process("report", "run")[1]


def test_sweep_table_fits_80_columns_with_unbroken_statistics(monkeypatch):
    row = [
        "cssam-gradient *",
        "97.12 ± 0.25",
        "96.08 ± 0.31",
        "3",
        "156,400",
        "1,234.5",
        "lr 0.1, rho 0.05",
    ]
    monkeypatch.setattr(console, "output", Console(width=80, file=(file := io.StringIO())))
    console.print_table(HEADERS, [row])
    assert "97.12 ± 0.25  96.08 ± 0.31" in file.getvalue()
    assert max(map(len, file.getvalue().splitlines())) <= 80
