"""Loading of the official file formats: IDX for MNIST and Fashion-MNIST, pickle for CIFAR."""

import gzip
import math
import pickle
import struct
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy._core import numeric

from flatstep.errors import InputError
from flatstep.experiments.data.cache import cache_in_memory_dataset
from flatstep.experiments.data.dataset import Array, Dataset, Split, validate_memory_size

_IDX_FILES = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
_CIFAR_DIRECTORIES = {
    "cifar-10-python.tar.gz": "cifar-10-batches-py",
    "cifar-100-python.tar.gz": "cifar-100-python",
}
# In order: the class names, the training batches and the test batch.
_CIFAR10_FILES = ["batches.meta", *(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
_CIFAR100_FILES = ["meta", "train", "test"]


def load_official_format(path: Path) -> Dataset | None:
    """Load the dataset in `path` or in torchvision's subdirectory of it; None if there is none.

    Raises:
        InputError: If a file is missing or corrupt, or `path` contains several datasets.
    """
    if path.is_file():
        if path.name.endswith((".tar.gz", ".tgz", ".tar")):
            return cache_in_memory_dataset(path, [path], partial(_read_cifar_archive, path))
        return None
    if load := _find_loader(path):
        return load()
    candidates = [
        path / "raw",
        *path.glob("*/raw"),
        *(path / n for n in _CIFAR_DIRECTORIES.values()),
    ]
    loaders = {candidate: load for candidate in candidates if (load := _find_loader(candidate))}
    for archive, directory in _CIFAR_DIRECTORIES.items():
        if (path / archive).is_file() and path / directory not in loaders:
            loaders[path / archive] = partial(load_official_format, path / archive)  # type: ignore[assignment]
    if len(loaders) > 1:
        paths = ", ".join(sorted(map(str, loaders)))
        raise InputError(f"{path} contains several datasets. Pass one to --data: {paths}")
    return next((load() for load in loaders.values()), None)


def _find_loader(directory: Path) -> Callable[[], Dataset] | None:
    """Return a function that loads the official files in `directory`, or None if it has none."""
    if any(_find_idx_file(directory, name) for name in _IDX_FILES):
        files = [_find_idx_file(directory, name) or directory / name for name in _IDX_FILES]
        read = _read_idx_dataset
    elif (directory / "meta").is_file() and (directory / "train").is_file():
        files, read = [directory / name for name in _CIFAR100_FILES], _read_cifar_directory
    elif any((directory / name).is_file() for name in _CIFAR10_FILES):
        files, read = [directory / name for name in _CIFAR10_FILES], _read_cifar_directory
    else:
        return None

    def load_files() -> Dataset:
        if missing := [file.name for file in files if not file.is_file()]:
            raise InputError(f"{directory} is missing {', '.join(missing)}.")
        return cache_in_memory_dataset(directory, files, partial(read, files))

    return load_files


@contextmanager
def _wrap_decode_errors(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError),
        *(pickle.UnpicklingError, struct.error, tarfile.TarError, zlib.error),
    ) as error:
        raise InputError(f"{name} is corrupt or not in the official format: {error}") from error


def _find_idx_file(directory: Path, name: str) -> Path | None:
    filenames = [name, f"{name}.gz", name.replace("-idx", ".idx")]
    return next((directory / s for s in filenames if (directory / s).is_file()), None)


def _read_idx_dataset(files: list[Path]) -> Dataset:
    splits = []
    for images_file, labels_file in (files[:2], files[2:]):
        images, labels = _read_idx(images_file, 3), _read_idx(labels_file, 1)
        if len(images) != len(labels):
            raise InputError(
                f"{images_file} has {len(images)} images, but {labels_file} has "
                f"{len(labels)} labels."
            )
        splits.append(Split(images[..., None], labels))
    class_count = 1 + max(int(split.labels.max(initial=0)) for split in splits)
    return Dataset(classes=list(map(str, range(class_count))), train=splits[0], test=splits[1])


def _read_idx(path: Path, ndim: int) -> Array:
    with (
        _wrap_decode_errors(path),
        gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file,
    ):
        magic, *shape = struct.unpack(f">{1 + ndim}I", file.read(4 + 4 * ndim))
        if magic != 0x800 + ndim:
            raise ValueError(f"its magic number is {magic:#010x}")
        validate_memory_size(size := math.prod(shape), str(path))
        content = bytearray(file.read(size + 1))  # gzip verifies its checksum only at EOF
        if len(content) != size:
            raise ValueError(f"its header specifies {size} bytes, but it has {len(content)}")
        return np.frombuffer(content, np.uint8).reshape(shape)


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that allows only NumPy arrays and built-in containers."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "dtype"): np.dtype,
            ("numpy", "ndarray"): _NDARRAY_PLACEHOLDER,
            ("numpy.core.multiarray", "_reconstruct"): _create_empty_array,
            ("numpy.core.numeric", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
            ("_codecs", "encode"): _encode_latin1,
        }
        key = (module.replace("._core", ".core"), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"it references the forbidden global {module}.{name}")
        return allowed[key]


_NDARRAY_PLACEHOLDER = object()  # ndarray's constructor could wrap arbitrary memory


def _create_empty_array(*_: object) -> Array:
    return np.empty(0, np.uint8)  # pickle then sets its shape, dtype and contents


def _encode_latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")


def _unpickle_batch(file: IO[bytes], name: object) -> dict[str, Any]:
    with _wrap_decode_errors(name):
        content = _ArrayUnpickler(file, encoding="latin1").load()
        return {_decode_string(key): value for key, value in content.items()}


def _decode_string(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _read_cifar_directory(files: list[Path]) -> Dataset:
    contents = []
    for path in files:
        with path.open("rb") as file:
            contents.append(_unpickle_batch(file, path))
    return _build_cifar_dataset(contents, files[0].parent)


def _read_cifar_archive(path: Path) -> Dataset:
    contents = {}
    with _wrap_decode_errors(path), tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            if name in _CIFAR10_FILES + _CIFAR100_FILES and (file := archive.extractfile(member)):
                validate_memory_size(member.size, f"{name} in {path}")
                contents[name] = _unpickle_batch(file, f"{name} in {path}")
        archive.fileobj.read(-1)  # gzip verifies its checksum only at EOF
    names = _CIFAR100_FILES if "meta" in contents else _CIFAR10_FILES
    if missing := [name for name in names if name not in contents]:
        raise InputError(f"{path} is not a CIFAR archive: it is missing {', '.join(missing)}.")
    return _build_cifar_dataset([contents[name] for name in names], path)


def _build_cifar_dataset(contents: list[dict[str, Any]], source: Path) -> Dataset:
    meta, *train, test = contents
    prefix = "fine_" if "fine_label_names" in meta else ""

    def build_split(batches: list[dict[str, Any]]) -> Split:
        rows = np.concatenate([batch["data"] for batch in batches], dtype=np.uint8)
        labels = np.concatenate([batch[f"{prefix}labels"] for batch in batches], dtype=np.int64)
        if labels.min() < 0 or labels.max() >= len(classes):
            raise ValueError(f"a label is outside [0, {len(classes)})")
        images = rows.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        return Split(np.ascontiguousarray(images), labels)

    with _wrap_decode_errors(source):
        classes = [_decode_string(name) for name in meta[f"{prefix}label_names"]]
        return Dataset(classes=classes, train=build_split(train), test=build_split([test]))
