"""Parallel decoding of many images into one file, with the fewest channels and bits they need."""

import logging
import os
import shutil
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from flatstep.errors import InputError
from flatstep.experiments.data import images
from flatstep.experiments.data.dataset import get_chunk_size
from flatstep.experiments.image_format import ImageFormat

_SAMPLE_FILE_COUNT = 256
_MAX_FILES_PER_TASK = 16
# Pillow holds the GIL for most of the time that it takes to decode a small file.
_MIN_FILE_BYTES_FOR_THREADS = 10_000
_MIN_LEVEL_COUNT = 32
_logger = logging.getLogger(__name__)


class _ColorImageError(Exception):
    """An image has color, and the format is grayscale."""


class _ValueRange(NamedTuple):
    """The values of an image with more than 8 bits. `span` excludes outliers."""

    low: float
    high: float
    span: float
    is_integral: bool
    is_color: bool


def infer_image_size(files: list[str], max_size: int, version: int) -> tuple[int, int]:
    """Return the (width, height) of the images if it is uniform and small, otherwise a square."""
    with images.reject_oversized_images():
        sample = files[:: max(1, len(files) // _SAMPLE_FILE_COUNT)]
        sizes = [images.read_image_size(file, is_rotated=version > 1) for file in sample]
    if len(set(sizes)) == 1 and max(sizes[0]) <= max_size:
        return sizes[0]
    side = min(max_size, statistics.median_low(map(min, sizes)))
    return side, side


def write_images(files: list[str], image_format: ImageFormat, output: BinaryIO) -> ImageFormat:
    """Decode `files`, write them to `output` and return their format.

    Decoding starts in `image_format`, and restarts with more channels or bits if an image has them.
    """
    size = image_format.width, image_format.height
    _logger.info("Decoding and caching %s images of %d×%d pixels", f"{len(files):,}", *size)
    while True:
        try:
            _write_in_format(files, image_format, output)
        except _ColorImageError:
            image_format = replace(image_format, channels=3)
        except images.HighBitDepthError:
            image_format = _fit_value_range(files, image_format)
        else:
            return image_format


def _fit_value_range(files: list[str], image_format: ImageFormat) -> ImageFormat:
    """Return `image_format` with the white level and the dtype of `files`.

    The white level is inferred from the data, because 16-bit files often contain 12-bit values.
    """
    ranges = list(filter(None, _map_in_threads(_measure_range, files, files[0], "Scanning")))
    high = max(value_range.high for value_range in ranges)
    white_level = 1 if high <= 1 else max(255, (1 << int(high).bit_length()) - 1)

    def loses_contrast(value_range: _ValueRange) -> bool:
        step = 256 if value_range.is_color else white_level / 255  # Pillow keeps the high byte
        is_exact = value_range.is_integral and step <= 1
        is_low_contrast = not is_exact and 0 < value_range.span < _MIN_LEVEL_COUNT * step
        return is_low_contrast or value_range.low < -step / 2

    is_lossy = image_format.version > 1 and any(map(loses_contrast, ranges))
    return replace(image_format, white_level=white_level, dtype="float32" if is_lossy else "uint8")


def _map_in_threads[T, R](
    function: Callable[[T], R], tasks: Sequence[T], sample_file: str, description: str
) -> Iterator[R]:
    """Yield `function` of each task, which decodes files like `sample_file`, in order."""
    is_small = os.stat(sample_file).st_size < _MIN_FILE_BYTES_FOR_THREADS  # noqa: PTH116
    thread_count = 1 if is_small else torch.get_num_threads()
    with images.reject_oversized_images(), ThreadPoolExecutor(thread_count) as pool:
        try:
            yield from track_progress(pool.map(function, tasks), len(tasks), description)
        finally:
            pool.shutdown(cancel_futures=True)


def track_progress[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """Iterate over `items`, with a progress bar if stderr is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        return items
    return track(items, description, total, console=console, transient=True)


def _measure_range(file: str) -> _ValueRange | None:
    if (values := images.read_high_depth_values(file)) is None:
        return None
    low, inner_low, inner_high, high = map(float, np.quantile(values, [0, 0.01, 0.99, 1]))
    span = inner_high - inner_low or high - low
    return _ValueRange(low, high, span, not (values % 1).any(), values.shape[2] > 1)


def _write_in_format(files: list[str], image_format: ImageFormat, output: BinaryIO) -> None:
    output.truncate(0)
    _validate_disk_space(len(files), image_format, output)
    chunk_size = min(_MAX_FILES_PER_TASK, get_chunk_size(image_format.shape))
    lock = threading.Lock()

    def write_chunk(start: int) -> None:
        chunk_files = files[start : start + chunk_size]
        pixels = np.stack([images.decode_image(file, image_format) for file in chunk_files])
        if image_format.channels == 1 and (pixels != pixels[..., :1]).any():
            raise _ColorImageError
        with lock:
            output.seek(start * image_format.nbytes)
            output.write(np.ascontiguousarray(pixels[..., : image_format.channels]).data)

    list(_map_in_threads(write_chunk, range(0, len(files), chunk_size), files[0], "Decoding"))


def _validate_disk_space(count: int, image_format: ImageFormat, output: BinaryIO) -> None:
    # The name of an anonymous temporary file is its descriptor.
    directory = Path(output.name).parent if isinstance(output.name, str) else tempfile.gettempdir()
    required, free = count * image_format.nbytes, shutil.disk_usage(directory).free
    if required > free:
        raise InputError(
            f"{count:,} images of {image_format.width}×{image_format.height} pixels require at "
            f"least {required / 2**30:,.2f} GiB of disk space in {directory}, which has "
            f"{free / 2**30:,.2f} GiB. Use a smaller --image-size, or set FLATSTEP_CACHE to a "
            "directory on another disk."
        )
