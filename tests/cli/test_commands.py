import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from rich.console import Console
from support.files import COMMAND, run_command, write_class_directories
from support.fixtures import assert_identical
from support.forks import ModuleProcess

from flatstep.cli import console


def test_train_without_arguments_reaches_97_percent_on_digits():
    completed = subprocess.run([*COMMAND, "train"], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    curves_path = Path(completed.stdout.split()[-1])
    assert curves_path.read_bytes().startswith(b"\x89PNG")
    assert json.loads((curves_path.parent / "result.json").read_text())["test_accuracy"] >= 97


def test_resume_after_sigint_and_sigkill_is_bitwise_identical(tmp_path):
    data = write_class_directories(tmp_path / "[red] $pets^ 猫$", count=12)
    arguments = ["train", "--data", str(data), "--batch-size", "4", "--epochs", "20"]
    arguments += ["--momentum", "0.9", "--lr", "0.1", "--label-noise", "0.2", "--out"]
    reference = run_command(*arguments, "reference")
    assert "resnet20 on [red] $pets^ 猫$" in reference.stderr
    history, previous_history = Path("resumed/history.csv"), ""
    for signal_number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        process = ModuleProcess("flatstep", *arguments, "resumed")
        while not (history.exists() and history.read_text() != previous_history):
            assert process.is_alive()
            time.sleep(0.01)
        os.kill(process.pid, signal_number)
        assert process.wait_for_exit().returncode == status
        previous_history = history.read_text()
    assert "resumed after epoch" in run_command(*arguments, "resumed").stderr
    assert_identical(*(torch.load(f"{run}/weights.pt") for run in ("resumed", "reference")))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--method", "sgd", "--lr", "1e9"], 1, "Try --lr 1e+08"),
        (["--method", "sam", "--h1", "3"], 2, "--h1 has no effect"),
        (["--data", "[bold]missing"], 2, "'[bold]missing' is neither"),
        (["--epochs", "1", "--out", "/dev/null/run"], 2, "Not a directory"),
        (["--epochs", "many"], 2, "--epochs"),
        (["--method", "cssam"], 2, "sgd, not 'cssam'. CS-SAM is cssam-loss or"),
        (["--optimizer", "sam"], 2, "--optimizer. Select the optimizer with --method"),
        (["photos"], 2, "as in --data photos"),
    ],
)
def test_failure_prints_message_and_sets_exit_status(arguments, status, message):
    completed = run_command("train", *arguments)
    assert completed.returncode == status
    assert message in completed.stderr
    assert "Traceback" not in completed.stderr


@pytest.mark.parametrize("width", [20, 50, 70, 80, 200])
def test_narrow_terminal_does_not_truncate_table_cells(width, monkeypatch):
    headers = ["method", "test accuracy", "last epoch", "seeds", "settings", "gradients", "seconds"]
    row = ["cssam-loss *", "97.12 ± 0.25", "96.08 ± 0.31", "2", "lr 0.1, rho 0.05", "12,345", "4.5"]
    monkeypatch.setattr(console, "output", Console(width=width, file=(file := io.StringIO())))
    console.print_table(headers, [row])
    words = [word for word in file.getvalue().split() if word.strip("─")]
    assert sorted(words) == sorted(" ".join(headers + row).split())
    assert max(map(len, file.getvalue().splitlines())) <= max(width, 76)
    assert all(cell in file.getvalue() for cell in row[1:3])


def test_exception_in_model_prints_traceback_and_exits_with_status_3():
    Path("user_model.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(64, 10)\n"
        "    def forward(self, x):\n"
        "        assert len(x) < 100, 'too many rows'\n"
        "        return super().forward(x.flatten(1))\n"
    )
    completed = run_command("train", "--model", "user_model:Net", "--batch-size", "128")
    assert completed.returncode == 3
    assert 'user_model.py", line 6' in completed.stderr
    assert "too many rows" in completed.stderr


@pytest.mark.parametrize(
    ("code", "lazy_modules"),
    [
        ("from flatstep.cli import app; app(['train', '--help'])", "torch numpy matplotlib"),
        ("from flatstep import CSSAM, PerturbedSGD", "matplotlib rich scipy sklearn PIL"),
    ],
)
def test_heavy_modules_are_imported_lazily(code, lazy_modules):
    script = f"import sys; {code}; assert not sys.modules.keys() & {lazy_modules.split()}"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
