"""Runs that share a worker process give the same results as runs that have it to themselves."""

import os
import signal
from pathlib import Path

import pytest
import torch
from support.fixtures import assert_identical
from support.sweep_processes import read_pass_log, start_sweep, wait_for_success, wait_until

import flatstep
from flatstep import InputError
from flatstep.experiments.sweeps.interleaving import select_run_count

OPTIONS = ["--lr", "0.3,1,2", "--epochs", "3", "--repeats", "1", "--workers", "1"]
PLAN = {"model": "support.sweep_processes:LoggingModel", "epochs": 2, "repeats": 1}


def load_all_weights(directory):
    return {path.parent.name: torch.load(path) for path in Path(directory).glob("*/*/weights.pt")}


def test_interleaved_runs_equal_sequential_runs_also_after_kill():
    def start_random_sweep(*arguments):
        return start_sweep(*OPTIONS, "--capture", *arguments, model="RandomModel")

    wait_for_success(start_random_sweep("--out", "sequential"))
    expected, pass_count = load_all_weights("sequential"), len(read_pass_log())
    assert len(expected) == 3
    Path("pass_limit").write_text(str(pass_count * 3 // 2))
    process = start_random_sweep("--interleave", "3")
    wait_until(lambda: len(read_pass_log()) >= pass_count * 3 // 2, process)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait_for_exit()
    # One process has started all runs, and has finished none.
    assert len(set(read_pass_log()[pass_count:])) == 1
    assert len(list(Path().glob("sweep/*/*/checkpoint.pt"))) >= 2
    assert not load_all_weights("sweep")
    Path("pass_limit").unlink()
    wait_for_success(start_random_sweep("--interleave", "2"))
    assert_identical(load_all_weights("sweep"), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
@pytest.mark.parametrize("interleave", [None, 4])
def test_cuda_interleaved_runs_equal_sequential_runs(interleave):
    plan = {"method": ["sam", "perturbed-sgd"], "lr": [0.03, 0.1], "epochs": 6, "repeats": 1}
    plan |= {"model": "support.sweep_processes:RandomModel", "capture": True}
    weights = []
    for out, count in (("sequential", 1), ("interleaved", interleave)):
        flatstep.sweep(plan, out, interleave=count)
        weights.append(load_all_weights(out))
    assert len(weights[0]) == 4
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["LoggingModel", "ExitingModel"])
def test_failure_of_one_run_does_not_fail_others(model):
    Path("crash").touch()
    plan = PLAN | {"model": f"support.sweep_processes:{model}", "batch_size": [90, 100, 110]}
    with pytest.raises(InputError, match=r"1 of the runs failed.*batch_size 100"):
        flatstep.sweep(plan, workers=1, interleave=3)
    assert len(load_all_weights("sweep")) == 2


@pytest.mark.parametrize(
    ("saturation", "limit", "expected"), [(1, 16, 1), (4, 16, 4), (5, 16, 8), (99, 6, 6), (4, 0, 1)]
)
def test_run_count_stops_at_saturation_or_limit(saturation, limit, expected):
    assert select_run_count(lambda count: max(1, count / saturation), lambda: limit) == expected
