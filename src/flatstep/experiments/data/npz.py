"""Loading of .npz files with Keras-style array names, such as x_train and y_train."""

import logging
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from flatstep.errors import InputError
from flatstep.experiments.data.dataset import Array, Dataset, Split, validate_memory_size
from flatstep.experiments.data.scale_check import validate_same_scale
from flatstep.experiments.data.splits import infer_split

_ARRAY_NAME = re.compile(
    "([a-z]*?)(?:(?P<inputs>x|images|inputs|features|data)|(?P<labels>y|labels|targets))([a-z]*)"
)
_MAX_CHANNELS = 4
_logger = logging.getLogger(__name__)


def load_npz(path: Path) -> Dataset:
    """Load the dataset in `path`, or raise InputError if the file or an array is invalid."""
    with _open_archive(path) as archive:
        names = _find_array_names(archive)
        if unused := set(archive.files).difference(*names.values()):
            _logger.info("Ignored the arrays %s", sorted(unused))
        splits = {
            split: Split(
                _convert_inputs(x, _read_array(archive, x)),
                _convert_labels(y, _read_array(archive, y)),
            )
            for split, (x, y) in names.items()
        }
        for split, (x, y) in names.items():
            _validate_split(x, y, splits[split], splits["train"])
    classes = np.unique(splits["train"].labels)
    splits = {k: Split(v.storage, classes.searchsorted(v.labels)) for k, v in splits.items()}
    return Dataset.from_splits(list(map(str, classes)), splits)


def load_npz_inputs(path: Path) -> dict[str, Array]:
    """Return the input arrays in `path` by name, or raise InputError. Labels are optional."""
    with _open_archive(path) as archive:
        names = [name for name in archive.files if _parse_array_name(name)[1] == "inputs"]
        if not names:
            raise ValueError("it contains no inputs. Save it with np.savez(path, x=...)")
        return {name: _convert_inputs(name, _read_array(archive, name)) for name in names}


@contextmanager
def _open_archive(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            assert archive.zip is not None
            validate_memory_size(sum(m.file_size for m in archive.zip.infolist()), str(path))
            yield archive
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _read_header(archive: np.lib.npyio.NpzFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the dtype of an array without loading it."""
    assert archive.zip is not None
    is_array = f"{name}.npy" in archive.zip.namelist()
    with archive.zip.open(name + ".npy" * is_array) as file:
        is_version_1 = npy_format.read_magic(file)[0] == 1
        read = (
            npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
    return shape, dtype


def _read_array(archive: np.lib.npyio.NpzFile, name: str) -> Array:
    if _read_header(archive, name)[1].hasobject:
        dtype = "str" if _parse_array_name(name)[1] == "labels" else "float"
        raise ValueError(
            f"{name} has dtype=object, and loading such an array can run code. "
            f"Save it as {name}=np.asarray(values, dtype={dtype})"
        )
    array: Array = archive[name]
    return array


def _validate_split(x_name: str, y_name: str, split: Split, train: Split) -> None:
    if len(split.storage) != len(split):
        raise ValueError(f"{x_name} has {len(split.storage)} rows, but {y_name} has {len(split)}")
    if unknown := set(split.labels.tolist()) - set(train.labels.tolist()):
        raise ValueError(f"{y_name} has the class {min(unknown)!r}, but the training labels do not")
    if split is not train and split.shape[1:] == train.shape[1:]:
        validate_same_scale(x_name, split, train)


def _parse_array_name(name: str) -> tuple[str | None, str | None]:
    """Return the split and the role, "inputs" or "labels", that `name` denotes."""
    if match := _ARRAY_NAME.fullmatch(re.sub("[_ -]", "", name.lower())):
        remainder = match[1] + match[4]
        if split := infer_split(remainder) if remainder else "train":
            return split, "inputs" if match["inputs"] else "labels"
    return None, None


def _find_array_names(archive: np.lib.npyio.NpzFile) -> dict[str, tuple[str, str]]:
    """Return the names of the input array and the label array of each split."""
    keys: dict[tuple[str | None, str | None], str] = {}
    for key in archive.files:
        split, role = _parse_array_name(key)
        if split and keys.setdefault((split, role), key) != key:
            raise ValueError(f"{keys[split, role]} and {key} are both {split} {role}. Remove one")
    names = {}
    for split in ("train", "validation", "test"):
        x, y = keys.get((split, "inputs")), keys.get((split, "labels"))
        if x and y:
            names[split] = x, y
        elif split == "train":
            raise ValueError(
                f"it contains {', '.join(archive.files) or 'no arrays'}. Save it with "
                "np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)"
            )
        elif x or y:
            raise ValueError(f"it contains {x or y} without its {'labels' if x else 'inputs'}")
    example_numel = math.prod(_read_header(archive, names["train"][0])[0][1:])
    for key in sorted(set(archive.files).difference(keys.values())):
        shape = _read_header(archive, key)[0]
        if len(shape) > 1 and shape[0] > 1 and math.prod(shape[1:]) == example_numel:
            raise ValueError(
                f"{key} appears to contain examples, but its split is unknown. Name it x_val or "
                "x_test, or remove it"
            )
    return names


def _convert_inputs(name: str, array: Array) -> Array:
    """Convert `array` to the layout and dtype of `Split.inputs`."""
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3, 4) or not array.size:
        raise ValueError(
            f"{name} must be numeric images or a table, not {array.dtype} of shape {array.shape}"
        )
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and _is_channels_first(*array.shape[1:]):
        array = array.transpose(0, 2, 3, 1)
    if array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    ranges = np.ptp(array, axis=0) if array.ndim == 2 and array.dtype.kind != "b" else 0
    if np.any((ranges > 0) & (ranges < 1e-6 * abs(array[0]))):
        raise ValueError(f"a column of {name} is constant in float32. Subtract its mean")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, dtype=np.float32)
    is_finite = np.isfinite(array).reshape(len(array), -1).all(1)
    if not is_finite.all():
        raise ValueError(f"{name}[{is_finite.argmin()}] contains NaN or infinity")
    return array


def _is_channels_first(first: int, middle: int, last: int) -> bool:
    return last > _MAX_CHANNELS and (first <= _MAX_CHANNELS or first != middle == last)


def _convert_labels(name: str, array: Array) -> Array:
    """Convert `array` to a vector of integers or strings."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)  # one-hot
    if array.ndim == 1 and array.dtype.kind in "US":
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    if array.ndim != 1 or not np.isfinite(array).all() or (array % 1).any():
        raise ValueError(f"{name} must contain one integer or string label per example")
    return array.astype(np.int64)
