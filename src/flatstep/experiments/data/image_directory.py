"""Loading of images in the layout ``CLASS/IMAGE`` or ``SPLIT/CLASS/IMAGE``."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import BinaryIO

import numpy as np

from flatstep.errors import InputError
from flatstep.experiments.data.cache import load_cached, map_array
from flatstep.experiments.data.dataset import Dataset, create_consecutive_splits
from flatstep.experiments.data.image_store import infer_image_size, write_images
from flatstep.experiments.data.splits import ensure_test_split, infer_split, is_held_out_name
from flatstep.experiments.image_format import ImageFormat

_logger = logging.getLogger(__name__)

# Includes formats that Pillow cannot read, so that they raise an error instead of being ignored.
_IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp", ".heic", ".heif", ".jxl"),
)
_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "desktop.ini", "thumbs.db"}

_FilesByClass = dict[str, list[str]]


def load_image_directory(
    root: Path, image_size: int | None, max_image_size: int, version: int
) -> Dataset:
    """Load the images under `root`, or raise InputError if the layout or an image is invalid."""
    ignored: list[str] = []
    listings = {name: _list_classes(path, ignored) for name, path in _find_splits(root).items()}
    for name, listing in listings.items():
        if unknown := sorted(listing.keys() - listings["train"].keys()):
            raise InputError(f"The {name} class {unknown[0]!r} has no training images in {root}.")
    if ignored:
        _logger.info("Ignored %d non-image files, such as %r", len(ignored), ignored[0])
    files = [file for listing in listings.values() for paths in listing.values() for file in paths]

    def decode_dataset(output: BinaryIO) -> Dataset:
        size = (
            (image_size, image_size)
            if image_size
            else infer_image_size(files, max_image_size, version)
        )
        image_format = write_images(files, ImageFormat(*size, version=version), output)
        pixels = map_array(output, (len(files), *image_format.shape), image_format.dtype)
        indices = {name: index for index, name in enumerate(sorted(listings["train"]))}
        labels = {
            split: np.repeat([indices[name] for name in listing], list(map(len, listing.values())))
            for split, listing in listings.items()
        }
        splits = create_consecutive_splits(pixels, labels)
        # With its final splits in the cache, the dataset is hashed once per load.
        return ensure_test_split(Dataset.from_splits(list(indices), splits, image_format))

    return load_cached(root, files, decode_dataset, (image_size, max_image_size, version))


def list_images(directory: Path) -> list[str]:
    """Return the image files under `directory`, recursively and in sorted order."""
    return _list_images(str(directory), [], frozenset())


def _find_splits(root: Path) -> dict[str, Path]:
    """Return the directory of each split. Without split directories, `root` is the train split.

    The directories in `root` must be either all splits or all classes.
    """
    nested = {child: _list_directories(child) for child in _list_directories(root)}
    names = {child: infer_split(child.name) for child in nested}
    # A class can be named "train", but then its directory contains images, not directories.
    has_split = any((names[c] and nested[c]) or is_held_out_name(c.name) for c in nested)
    if has_split or (nested and all(names.values())):
        return _validate_splits(root, names)
    if len(nested) == 1 and any(nested.values()):
        return _find_splits(*nested)  # extracting an archive often adds one level
    subdirectory_names = [{path.name for path in paths} for paths in nested.values()]
    shared = set.intersection(*subdirectory_names) if nested else set()
    if shared and max(map(len, subdirectory_names)) > 1:
        raise InputError(
            f"All directories in {root} have the subdirectory {min(shared)!r}, "
            "so the classes are ambiguous. Use the layout train/CLASS and test/CLASS."
        )
    return {"train": root}


def _validate_splits(root: Path, names: dict[Path, str | None]) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for child, name in names.items():
        if name and splits.setdefault(name, child) != child:
            raise InputError(f"{splits[name]} and {child} are both the {name} split. Remove one.")
    split = next(iter(splits.values()))
    for child, name in names.items():
        if not name and list_images(child):
            raise InputError(
                f"The layout of {root} is ambiguous: {split.name!r} appears to be a split, but "
                f"{child.name!r} is not train, val or test. If they are classes, move all classes "
                f"into a new directory named train. Otherwise rename or move {child.name!r}."
            )
    if "train" not in splits:
        raise InputError(f"{split} appears to be a split, but {root} has no train directory.")
    return splits


def _list_classes(split: Path, ignored: list[str]) -> _FilesByClass:
    """Return the image files of each class in `split`, and append other files to `ignored`."""
    if _list_directories(split) == [nested := split / split.name] and _list_directories(nested):
        split = nested  # extracting seg_train.zip creates seg_train/seg_train
    listing: _FilesByClass = {}
    for directory in _list_directories(split):
        files = _list_images(str(directory), ignored, frozenset([os.path.realpath(split)]))
        if not files:
            raise InputError(f"The class directory {str(directory)!r} contains no images.")
        listing.setdefault(_normalize_name(directory.name), []).extend(files)
    if not listing:
        raise InputError(
            f"{split} contains no class directories. Use one directory per class, as in "
            "train/cat/1.jpg, or remove this directory if its images have no labels."
        )
    if unlabeled := [
        e.path for e in _scan_directory(split) if not e.is_dir() and _is_image(e.name)
    ]:
        _logger.info("Ignored %d images without a class, such as %r", len(unlabeled), unlabeled[0])
    return listing


def _list_images(directory: str, ignored: list[str], ancestors: frozenset[str]) -> list[str]:
    if (real_path := os.path.realpath(directory)) in ancestors:
        raise InputError(f"{directory!r} is a link to one of its parent directories. Remove it.")
    files = []
    for entry in _scan_directory(directory):
        if entry.is_dir():
            files += _list_images(entry.path, ignored, ancestors | {real_path})
        else:
            (files if _is_image(entry.name) else ignored).append(entry.path)
    return files


def _list_directories(parent: Path) -> list[Path]:
    return [Path(entry.path) for entry in _scan_directory(parent) if entry.is_dir()]


def _scan_directory(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the sorted entries of `directory`, without hidden and system files."""
    with os.scandir(directory) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in _IGNORED_NAMES]
    return sorted(visible, key=lambda entry: _normalize_name(entry.name))


def _is_image(name: str) -> bool:
    return name.lower().rstrip().endswith(_IMAGE_SUFFIXES)


def _normalize_name(name: str) -> str:
    """Convert `name` to Unicode NFC, because macOS stores file names in decomposed form."""
    return unicodedata.normalize("NFC", name)
