"""Synthetic JPEG files with the size and the entropy of small photos."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

CLASS_COUNT, MAX_DISTINCT_COUNT = 10, 500


def write_photos(directory: Path, count: int) -> Path:
    """Write `count` images in class directories. Beyond the first 500, they are hard links."""
    rng, paths = np.random.default_rng(0), []
    for index in range(count):
        paths.append(path := directory / str(index % CLASS_COUNT) / f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= MAX_DISTINCT_COUNT:
            os.link(paths[index % MAX_DISTINCT_COUNT], path)
            continue
        size = int(rng.integers(320, 640)), int(rng.integers(320, 480))
        pixels = rng.integers(256, size=(48, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize(size).save(path, quality=85)
    return directory
