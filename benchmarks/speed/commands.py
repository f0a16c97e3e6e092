"""Time and peak memory of each command in a new process, at input sizes 1× and 10×."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.speed.timing import TableRows

ROUND_COUNT = 3
MINIMIZE_SCRIPT = """
import sys, torch, flatstep
weights = torch.linspace(1, 10, int(sys.argv[1]), dtype=torch.float64)
flatstep.minimize(lambda x: (weights * (x**2 + x**4)).sum(), torch.ones_like(weights))
"""
BASELINE_DECODING_SCRIPT = """
import sys, pathlib, numpy, torch.utils.data, PIL.Image
paths = sorted(pathlib.Path(sys.argv[1]).rglob("*.png"))
numpy.stack([numpy.asarray(PIL.Image.open(path).convert("RGB")) for path in paths])
"""
FLATSTEP_DECODING_SCRIPT = (
    "import sys, flatstep.experiments.data as data; data.load_dataset(sys.argv[1])"
)
WIDE_MODELS_SOURCE = """
from flatstep.experiments.models.networks import build_mlp
def build_size_1(input_shape, num_classes): return build_mlp(input_shape, num_classes, 1000)
def build_size_10(input_shape, num_classes): return build_mlp(input_shape, num_classes, 3240)
"""


def build_arguments(line: str) -> list[str]:
    """Return the interpreter arguments for the flatstep command `line`."""
    return ["-m", "flatstep", *shlex.split(line)]


def run_process(
    arguments: list[str],
    directory: Path,
    *,
    cold_cache: bool = False,
    get_bytes: Callable[[psutil.Process], int] = lambda process: process.memory_info().rss,
) -> tuple[float, float]:
    """Return the duration in seconds, and the peak RSS in MiB of the process and its children."""
    cache = directory / ("out/cache" if cold_cache else "cache")
    environment = os.environ | {"FLATSTEP_CACHE": str(cache)}
    shutil.rmtree(directory / "out", ignore_errors=True)
    start_time, peak = time.perf_counter(), 0
    redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(
        [sys.executable, *arguments], cwd=directory, env=environment, **redirects
    )
    while True:
        try:
            status = process.wait(0.05)
            break
        except psutil.TimeoutExpired:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(map(get_bytes, processes)))
    if status:
        raise RuntimeError(f"{shlex.join(arguments)} exited with status {status}")
    return time.perf_counter() - start_time, peak / 2**20


def write_inputs(directory: Path) -> None:
    rng = np.random.default_rng(0)
    (directory / "wide.py").write_text(WIDE_MODELS_SOURCE)
    for size in (1, 10):
        for index in range(2000 * size):
            (class_directory := directory / f"images{size}" / str(index % 10)).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype="u1")).save(
                class_directory / f"{index}.png"
            )
        inputs, labels = (
            rng.integers(256, size=(5000 * size, 32, 32, 3), dtype="u1"),
            np.arange(5000 * size) % 10,
        )
        np.savez(
            directory / f"tests{size}.npz",
            x_train=inputs[:20],
            y_train=labels[:20],
            x_test=inputs,
            y_test=labels,
        )
        run_process(
            build_arguments(f"train --model wide:build_size_{size} --epochs 1 --out wide{size}"),
            directory,
        )
    run_process(build_arguments("train --data tests1.npz --epochs 1 --out classifier"), directory)
    run_process(build_arguments("train --out one"), directory)
    for size, seed in [(n, seed) for n in (1, 10) for seed in range(20 * n)]:
        run_directory = shutil.copytree(
            directory / "one",
            directory / f"runs{size}/{seed}",
            ignore=shutil.ignore_patterns("*.pt"),
        )
        metadata = json.loads((run_directory / "run.json").read_text())
        metadata["settings"] |= {"seed": seed, "lr": 1 + seed % 5}
        (run_directory / "run.json").write_text(json.dumps(metadata))


def format_lr_grid(size: int) -> str:
    return ",".join(f"{lr:.3g}" for lr in np.geomspace(0.1, 1, 4 * size))


SCALED_COMMANDS: dict[str, Callable[[int], list[str]]] = {
    "train: 60 epochs of digits": lambda n: build_arguments(f"train --epochs {60 * n} --out out"),
    "decoding 2,000 images": lambda n: ["-c", FLATSTEP_DECODING_SCRIPT, f"images{n}"],
    "decoding them with PIL and NumPy": lambda n: ["-c", BASELINE_DECODING_SCRIPT, f"images{n}"],
    "loading them from the cache": lambda n: ["-c", FLATSTEP_DECODING_SCRIPT, f"images{n}"],
    "evaluation: 5,000 images, ResNet-20": lambda n: build_arguments(
        f"train --data tests{n}.npz --epochs 1 --out out"
    ),
    "predict: 2,000 images, ResNet-20": lambda n: build_arguments(
        f"predict classifier images{n} --out out/predictions.csv"
    ),
    "checkpoints: an epoch at 1M parameters": lambda n: build_arguments(
        f"train --model wide:build_size_{n} --epochs 1 --momentum 0.9 --out out"
    ),
    "minimize: 100,000 variables": lambda n: ["-c", MINIMIZE_SCRIPT, str(100_000 * n)],
    "probe: 1M parameters": lambda n: build_arguments(
        f"probe wide{n} --model wide:build_size_{n} --steps 10 --sample 128 --out out"
    ),
    "sweep: 4 short trials": lambda n: build_arguments(
        f"sweep --lr {format_lr_grid(n)} --epochs 5 --repeats 1 --out out"
    ),
    "report: 20 runs": lambda n: build_arguments(f"report runs{n} --out out/report.html"),
}
FIXED_COMMANDS = {
    "flatstep --help": build_arguments("--help"),
    "import torch": ["-c", "import torch"],
    "from flatstep import CSSAM": ["-c", "from flatstep import CSSAM"],
    "from pytorch_optimizer import SAM": ["-c", "from pytorch_optimizer import SAM"],
    "reproduce quick": build_arguments("reproduce quick --out out"),
}


def run_benchmark() -> TableRows:
    with tempfile.TemporaryDirectory() as name:
        write_inputs(directory := Path(name))

        def measure_medians(*variants: list[str], cold_cache: bool = False) -> list[list[float]]:
            rounds = [
                [run_process(variant, directory, cold_cache=cold_cache) for variant in variants]
                for _ in range(ROUND_COUNT)
            ]
            return np.median(rounds, axis=0).tolist()

        for label, command in SCALED_COMMANDS.items():
            (seconds, memory), large = measure_medians(
                command(1), command(10), cold_cache="decoding" in label
            )
            yield build_row(
                label, seconds, memory, round(large[0] / seconds, 1), round(large[1] / memory, 1)
            )
        for label, command in FIXED_COMMANDS.items():
            yield build_row(label, *measure_medians(command)[0], "", "")


def build_row(label: str, seconds: float, memory: float, *ratios: object) -> dict[str, object]:
    values = [label, round(seconds, 2), round(memory), *ratios]
    return dict(
        zip(["command", "seconds", "MiB", "time at 10×", "memory at 10×"], values, strict=True)
    )
