"""Decoding and one epoch of a very small model on images of 224 pixels. Requires Linux."""

import tempfile
from pathlib import Path

import psutil

from benchmarks.speed.commands import build_arguments, run_process
from benchmarks.speed.photos import write_photos
from benchmarks.speed.timing import TableRows

MODEL_SOURCE = """
from torch import nn
def build_model(num_classes):
    return nn.Sequential(nn.Conv2d(3, num_classes, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
COMMAND = (
    "train --data photos --model small:build_model --image-size 224 --augment resized-crop-flip "
    "--method sgd --batch-size 32 --epochs 1 --out out"
)


def get_anonymous_bytes(process: psutil.Process) -> int:
    """Return the resident memory without mapped files, which belong to the page cache."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def run_benchmark() -> TableRows:
    for count in (5000, 50_000):
        with tempfile.TemporaryDirectory() as name:
            write_photos((directory := Path(name)) / "photos", count)
            (directory / "small.py").write_text(MODEL_SOURCE)
            seconds, memory = run_process(
                build_arguments(COMMAND), directory, get_bytes=get_anonymous_bytes
            )
            cache_bytes = sum(path.stat().st_size for path in directory.glob("cache/decoded/*"))
        yield {
            "images": count,
            "seconds": round(seconds),
            "peak MiB": round(memory),
            "cache MiB": round(cache_bytes / 2**20),
        }
