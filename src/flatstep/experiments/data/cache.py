"""The on-disk cache of decoded datasets, which are read through a memory map.

An entry is one file: the inputs of all splits, a JSON index, and the index's length in 8 bytes.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pooch
from filelock import FileLock

from flatstep.experiments.data.dataset import Array, Dataset, Split, create_consecutive_splits
from flatstep.experiments.image_format import ImageFormat
from flatstep.experiments.serialization import atomic_write

# Part of every cache key. Increment it when the output of a decoder changes.
FORMAT_VERSION = 2
_LENGTH_BYTES = 8
_logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return ``$FLATSTEP_CACHE``, or flatstep's directory in the user's cache."""
    return Path(os.environ.get("FLATSTEP_CACHE") or pooch.os_cache("flatstep")).expanduser()


def load_cached(
    source: Path,
    files: Iterable[str | Path],
    decode: Callable[[BinaryIO], Dataset],
    variant: object = None,
) -> Dataset:
    """Return the cached dataset of `source`, or decode and cache it.

    Args:
        source: The path of the dataset. There is one cache entry per `source` and `variant`.
        files: The input files. A change to any of them invalidates the entry.
        decode: Writes all inputs to an empty file, and returns a dataset that maps it.
        variant: The decoding options.
    """
    name = hashlib.sha256(ascii((str(source.resolve()), variant)).encode()).hexdigest()[:32]
    path = get_cache_directory() / "decoded" / f"{name}.bin"
    key = _compute_key(source, files)
    if data := _read_entry(path, key):
        return data
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # the images may be private
        lock = FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        _logger.info("Decoding into a temporary file, because the cache is not writable: %s", error)
        with tempfile.TemporaryFile() as file:
            return decode(file)
    with lock:
        if data := _read_entry(path, key):  # another process has written it
            return data
        for stale_path in [path, *path.parent.glob(f".{path.name}.*")]:
            stale_path.unlink(missing_ok=True)
        with atomic_write(path) as file:
            _write_index(file, key, decode(file))  # Windows cannot rename a file that is mapped
        if not (data := _read_entry(path, key, verify=False)):
            raise OSError(f"Cannot read the cache entry {path} after writing it.")
        return data


def cache_in_memory_dataset(
    source: Path, files: Iterable[str | Path], decode: Callable[[], Dataset]
) -> Dataset:
    """Call `load_cached` for a decoder that returns its dataset in memory."""

    def write_inputs(file: BinaryIO) -> Dataset:
        data = decode()
        for split in data.splits.values():
            file.writelines(chunk.tobytes() for chunk in split.iter_chunks())
        shape = (sum(map(len, data.splits.values())), *data.train.shape[1:])
        storage = map_array(file, shape, data.train.storage.dtype.name)
        labels = {name: split.labels for name, split in data.splits.items()}
        return Dataset.from_splits(data.classes, create_consecutive_splits(storage, labels))

    return load_cached(source, files, write_inputs)


def map_array(file: BinaryIO, shape: tuple[int, ...], dtype: str) -> Array:
    """Map the start of `file` as a read-only array."""
    file.flush()
    return np.memmap(file, dtype, "r", shape=shape)


def _compute_key(source: Path, files: Iterable[str | Path]) -> str:
    digest = hashlib.sha256(str(FORMAT_VERSION).encode())
    for file in files:
        stat = os.stat(file)  # noqa: PTH116 - constructing a million Path objects is slow
        name = str(file).removeprefix(str(source))
        digest.update(ascii((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()


def _write_index(file: BinaryIO, key: str, data: Dataset) -> None:
    index = {
        "key": key,
        "checksum": data.checksum,
        "classes": data.classes,
        "shape": data.train.storage.shape,
        "dtype": data.train.storage.dtype.name,
        "image_format": data.image_format and asdict(data.image_format),
        "splits": {k: [v.labels.tolist(), v.rows.tolist()] for k, v in data.splits.items()},
    }
    file.seek(0, os.SEEK_END)
    file.write(file.write(json.dumps(index).encode()).to_bytes(_LENGTH_BYTES))


def _read_entry(path: Path, key: str, *, verify: bool = True) -> Dataset | None:
    """Return the dataset in `path`, or None if the entry is missing, stale or corrupt."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        length = int.from_bytes(file.read())
        file.seek(-_LENGTH_BYTES - length, os.SEEK_END)
        index = json.loads(file.read(length))
        if index["key"] == key:
            storage = map_array(file, tuple(index["shape"]), index["dtype"])
            splits = {k: Split(storage, *map(np.array, v)) for k, v in index["splits"].items()}
            image_format = index["image_format"] and ImageFormat(**index["image_format"])
            data = Dataset.from_splits(index["classes"], splits, image_format)
            if not verify:
                vars(data)["checksum"] = index["checksum"]  # the cached property
            if data.checksum == index["checksum"]:
                return data
    return None
