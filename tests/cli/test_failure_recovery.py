"""Full disks, kills and concurrent processes cause no data loss, and produce clear errors."""

import os
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from support.files import COMMAND, run_command
from support.fixtures import assert_identical
from support.forks import ModuleProcess, run_module
from support.runs import run_until_second_epoch
from support.sweep_processes import (
    read_pass_log,
    read_trials,
    start_sweep,
    wait_for_success,
    wait_until,
)

from flatstep import InputError, Settings, train

SHORT_RUN, SHORT_RUN_ARGUMENTS = Settings(epochs=3), ["train", "--epochs", "3", "--out", "run"]


def assert_resume_matches_reference():
    directories = [train(SHORT_RUN, out).folder for out in ("run", "reference")]
    assert_identical(*(torch.load(directory / "weights.pt") for directory in directories))
    assert not list(Path("run").glob("*partial"))


def assert_error_exit(completed, message):
    assert (completed.returncode, "Traceback" in completed.stderr) == (2, False), completed.stderr
    assert "BufferError" not in completed.stderr
    assert message in completed.stderr


def run_with_file_size_limit(arguments):
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (300_000, 300_000))
    return ModuleProcess("flatstep", *arguments, preexec_fn=set_limit).wait_for_exit()


def test_full_disk_preserves_last_checkpoint():
    run_until_second_epoch(SHORT_RUN, "run")
    checkpoint_bytes = Path("run/checkpoint.pt").read_bytes()
    assert_error_exit(
        run_with_file_size_limit(SHORT_RUN_ARGUMENTS), "File too large: 'run/checkpoint.pt'"
    )
    assert Path("run/checkpoint.pt").read_bytes() == checkpoint_bytes
    assert_resume_matches_reference()


def test_sweep_resumes_after_full_disk():
    arguments = ["sweep", "--rho", "0.3,1", "--epochs", "2", "--repeats", "1"]
    assert_error_exit(run_with_file_size_limit(arguments), "File too large")
    assert run_command(*arguments).returncode == 0
    statuses = [trial["score"]["status"] for trial in read_trials("sweep/cssam-loss")]
    assert statuses == ["finished"] * 2


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_read_only_output_directory_exits_with_error(command):
    Path("run").mkdir(mode=0o555)
    drop_privileges = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    if drop_privileges and not shutil.which("setpriv"):
        pytest.skip("root ignores file permissions, and setpriv is not installed")
    arguments = [*drop_privileges, *COMMAND, command, "--epochs", "1", "--out", "run"]
    assert_error_exit(
        subprocess.run(arguments, capture_output=True, text=True), "Permission denied"
    )


@pytest.mark.parametrize("write_count", [2, 6])
def test_sigkill_during_write_is_recoverable(write_count):
    code = f"""
import itertools, os, flatstep.cli
calls = itertools.count(1)
def kill_on_last_write(file):
    if next(calls) == {write_count}:
        os.ftruncate(file, 99)
        os.kill(os.getpid(), 9)
os.fsync = kill_on_last_write
flatstep.cli.main({SHORT_RUN_ARGUMENTS})
"""
    Path("kill_during_write.py").write_text(code)
    assert run_module("kill_during_write").returncode == -9
    assert_resume_matches_reference()


def test_concurrent_run_in_same_directory_raises():
    def start_second_run(progress):
        if progress.steps_done == 15:
            with pytest.raises(InputError, match="Another process is training"):
                train(SHORT_RUN, "run")

    train(SHORT_RUN, "run", on_step=start_second_run)
    assert_resume_matches_reference()


def test_concurrent_sweeps_in_same_directory_run_each_trial_once():
    Path("pass_limit").write_text("0")
    processes = [
        start_sweep("--method", "sgd", "--lr", "0.1,0.2,0.3", "--epochs", 1) for _ in range(2)
    ]
    wait_until(lambda: len(set(read_pass_log())) == 2, *processes)
    Path("pass_limit").unlink()
    for process in processes:
        wait_for_success(process)
    assert (len(read_pass_log()), len(read_trials("sweep/sgd"))) == (5 * 11, 5)
