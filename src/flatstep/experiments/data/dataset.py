"""Classification datasets, whose inputs are in memory or memory-mapped."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from flatstep.errors import InputError
from flatstep.experiments.image_format import ImageFormat

Array = NDArray[Any]

# Converting the data copies it, which doubles its size, and the model also requires memory.
_MAX_MEMORY_FRACTION = 1 / 3
_CHUNK_NUMEL = 1 << 20


@dataclass(frozen=True)
class Split:
    """The examples of one split. Selecting examples does not copy their inputs.

    Attributes:
        storage: A uint8 or float32 array of shape (M, height, width, channels) or (M, features).
        labels: Indices into `Dataset.classes`, of shape (N,).
        rows: The row of `storage` for each example. The default is all rows, in order.
    """

    storage: Array
    labels: Array
    rows: Array = field(default=None)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        if self.rows is None:
            object.__setattr__(self, "rows", np.arange(len(self.storage)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `inputs`."""
        return (len(self.rows), *self.storage.shape[1:])

    @property
    def inputs(self) -> Array:
        """An in-memory copy of all inputs."""
        return self.read_inputs(slice(None))

    def read_inputs(self, index: Array | slice) -> Array:
        """Return an in-memory copy of the inputs that `index` selects."""
        return np.asarray(self.storage)[self.rows[index]]

    def iter_chunks(self) -> Iterator[Array]:
        """Yield all inputs in consecutive chunks of bounded size."""
        chunk_size = get_chunk_size(self.shape[1:])
        for start in range(0, len(self), chunk_size):
            yield self.read_inputs(slice(start, start + chunk_size))

    def select_examples(self, index: Array) -> "Split":
        """Return the examples that `index`, an integer array or a boolean mask, selects."""
        return Split(self.storage, self.labels[index], self.rows[index])


def create_consecutive_splits(storage: Array, labels: dict[str, Array]) -> dict[str, Split]:
    """Return a split for each entry of `labels`, over consecutive rows of `storage`."""
    splits, start = {}, 0
    for name, values in labels.items():
        splits[name] = Split(storage, values, np.arange(start, start + len(values)))
        start += len(values)
    return splits


def get_chunk_size(example_shape: tuple[int, ...]) -> int:
    """Return the number of examples to process at a time."""
    return max(1, _CHUNK_NUMEL // math.prod(example_shape))


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The class names and the splits of a dataset, and the format if it has image files."""

    classes: list[str]
    train: Split
    validation: Split | None = None
    test: Split | None = None
    image_format: ImageFormat | None = None

    @classmethod
    def from_splits(
        cls, classes: list[str], splits: dict[str, Split], image_format: ImageFormat | None = None
    ) -> "Dataset":
        """Create a dataset. If `splits` has no "test", its "validation" becomes the test split."""
        if "test" not in splits and "validation" in splits:
            splits = {"train": splits["train"], "test": splits["validation"]}
        return cls(classes=classes, image_format=image_format, **splits)

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that are not None, by name."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one model input: (channels, height, width) or (features,)."""
        *spatial_shape, channels = self.train.shape[1:]
        return (channels, *spatial_shape)

    @cached_property
    def checksum(self) -> str:
        """The SHA-256 digest of the shapes, inputs and labels of all splits."""
        digest = hashlib.sha256()
        for split in self.splits.values():
            digest.update(repr(split.shape).encode())
            for chunk in split.iter_chunks():
                digest.update(np.ascontiguousarray(chunk).data)
            digest.update(split.labels.astype("<i8").data)
        return digest.hexdigest()


def validate_memory_size(nbytes: int, description: str, hint: str = "Use fewer examples.") -> None:
    """Check that data fits in memory before it is loaded.

    Args:
        nbytes: The size of the loaded data.
        description: The name of the data, which starts the error message.
        hint: The suggested fix, which ends the error message.

    Raises:
        InputError: If `nbytes` exceeds a third of the available memory.
    """
    limit = psutil.virtual_memory().available * _MAX_MEMORY_FRACTION
    if nbytes > limit:
        raise InputError(
            f"{description} would require {nbytes / 2**30:,.1f} GiB, and the limit is a third of "
            f"the available memory, {limit / 2**30:,.1f} GiB. {hint}"
        )
