"""Sweeps in child processes, and instrumented models that tests control through files."""

import json
import math
import multiprocessing
import os
import random
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import nn

from flatstep.experiments.allocator import configure_allocator
from flatstep.experiments.models.networks import build_mlp
from support.forks import ModuleProcess

_LOCKS = []  # keeps the locks alive until the process exits
_DIVERGENCE_WEIGHT_NORM = 4.2


class LoggingModel(nn.Module):
    """Appends its process ID to passes.log in every training pass.

    While the file pass_limit exists, a pass blocks once the log has that many lines. While the
    file crash exists, a batch of 100 examples raises an exception.
    """

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.mlp = build_mlp(input_shape, num_classes, width=16)

    def forward(self, x):
        if self.training:
            with Path("passes.log").open("a") as log:
                print(os.getpid(), file=log)
            with suppress(FileNotFoundError):
                while int(Path("pass_limit").read_text() or 0) <= len(read_pass_log()):
                    time.sleep(0.01)
            if Path("crash").exists() and len(x) == 100:
                raise ZeroDivisionError("in the user's model")
        return self.mlp(x)


class RandomModel(LoggingModel):
    """Draws from the global generators of torch, Python and NumPy."""

    def forward(self, x):
        scale = 1 + self.training * (random.random() + np.random.random()) / 10
        return super().forward(nn.functional.dropout(x, 0.1, self.training)) * scale


class ExitingModel(LoggingModel):
    """Terminates its process on a batch of 100 examples."""

    def forward(self, x):
        if len(x) == 100:
            os._exit(1)
        return super().forward(x)


class DivergingModel(LoggingModel):
    """Returns NaN once the weight norm of its last layer exceeds a threshold."""

    def forward(self, x):
        return super().forward(x) * (
            math.nan if self.mlp[-1].weight.norm() > _DIVERGENCE_WEIGHT_NORM else 1
        )


def build_model_with_semaphore(input_shape, num_classes):
    """Also create an inter-process lock that is never deleted, as a progress bar does."""
    _LOCKS.append(multiprocessing.RLock())
    return build_mlp(input_shape, num_classes, width=16)


def build_model_with_thread(input_shape, num_classes):
    """Also start a thread that logs its process ID to blocked.log and then blocks the exit."""

    def block_exit():
        threading.main_thread().join()
        with Path("blocked.log").open("a") as log:
            print(os.getpid(), file=log)
        time.sleep(120)

    threading.Thread(target=block_exit).start()
    return build_mlp(input_shape, num_classes, width=16)


def build_model_with_width_from_file(input_shape, num_classes):
    return build_mlp(input_shape, num_classes, width=int(Path("width").read_text()))


def build_model_and_record_allocator(input_shape, num_classes):
    """Also write to allocator.log whether this process has called configure_allocator."""
    Path("allocator.log").write_text(str(configure_allocator.cache_info().currsize > 0))
    return build_mlp(input_shape, num_classes, width=16)


def read_pass_log():
    """Return the process ID of each training pass of a LoggingModel."""
    log = Path("passes.log")
    return log.read_text().split() if log.exists() else []


def start_sweep(*arguments, model="LoggingModel"):
    """Start ``flatstep sweep`` in a new process group."""
    arguments = "sweep", "--model", f"{__name__}:{model}", *arguments
    return ModuleProcess("flatstep", *arguments, preexec_fn=os.setsid)


def wait_until(condition, *processes):
    """Poll `condition`, and fail on a timeout or if one of `processes` exits."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.is_alive(), process.wait_for_exit().stderr
        time.sleep(0.01)


def wait_for_success(process):
    """Assert that `process` exits with status 0, and return its stdout and stderr."""
    completed = process.wait_for_exit(timeout=180)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout + completed.stderr


def read_trials(directory):
    """Return the trials and reruns in sweep.json, with their durations set to 0."""
    manifest = json.loads(Path(directory, "sweep.json").read_text())
    trials = manifest["trials"] + manifest["reruns"]
    return [trial | {"score": trial["score"] | {"train_seconds": 0}} for trial in trials]
