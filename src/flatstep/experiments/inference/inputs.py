"""Reading of the files to classify, in the format of a run's training data."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from flatstep.errors import InputError
from flatstep.experiments.data import images, load_dataset
from flatstep.experiments.data.dataset import Array
from flatstep.experiments.data.image_directory import list_images
from flatstep.experiments.data.npz import load_npz_inputs
from flatstep.experiments.image_format import DECODER_VERSION, ImageFormat
from flatstep.experiments.training.stored_run import StoredRun

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
# Training data whose mean plus three standard deviations is below this is not in pixel units.
_MIN_PIXEL_RANGE = 32
_MAX_SCALE_RATIO = 20

Batch = tuple[list[str], Array]
"""The name of each example, and the examples in the layout of `Split.storage`."""


def list_input_files(paths: Sequence[Path]) -> list[str]:
    """Return `paths`, with each directory replaced by the images under it."""
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not (found := list_images(path) if path.is_dir() else [str(path)]):
            raise InputError(f"{path} contains no images.")
        files += found
    return files


def iter_array_batches(run: StoredRun, file: str, batch_size: int) -> Iterator[Batch]:
    """Yield the rows of all input arrays in the .npz `file`."""
    channels, *size = run.metadata["data"]["input_shape"]
    for name, array in load_npz_inputs(Path(file)).items():
        if array.shape[1:] != (*size, channels):
            raise InputError(
                f"The examples in {name} of {file} have shape {array.shape[1:]}, but the training "
                f"examples had shape {(*size, channels)}."
            )
        for start in range(0, len(array), batch_size):
            rows = array[start : start + batch_size]
            yield [f"{file}:{name}[{start + index}]" for index in range(len(rows))], rows


def iter_image_batches(run: StoredRun, files: list[str], batch_size: int) -> Iterator[Batch]:
    """Yield the images in `files`, decoded like those on which `run` was trained."""
    image_format = _get_image_format(run)
    get_trained_format = cache(partial(_recover_high_depth_format, run))

    def decode_file(file: str) -> Array:
        try:
            return images.decode_image(file, image_format)
        except images.HighBitDepthError:
            # The run was trained on 8 bits, so assume that the file uses the range of its type.
            white_level = 1 if np.max(images.read_high_depth_values(file)) <= 1 else 65535  # type: ignore[arg-type]
            return images.decode_image(
                file, get_trained_format() or replace(image_format, white_level=white_level)
            )

    with images.reject_oversized_images(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(files), batch_size):
            names = files[start : start + batch_size]
            pixels = np.stack(list(pool.map(decode_file, names)))
            if image_format.channels == 1:
                pixels = (pixels @ _LUMA_WEIGHTS)[..., None].astype(np.float32)
            yield names, pixels


def _get_image_format(run: StoredRun) -> ImageFormat:
    data = run.metadata["data"]
    if stored := data.get("image_format"):
        return stored
    channels, *size = data["input_shape"]
    estimated_max = max(mean + 3 * std for mean, std in zip(data["mean"], data["std"], strict=True))
    if not size or channels not in (1, 3) or estimated_max < _MIN_PIXEL_RANGE:
        raise InputError(
            f"The run in {run.directory.path} was not trained on pixels from 0 to 255, so it "
            "cannot classify images. Pass an .npz file with an array x like the training inputs."
        )
    return ImageFormat(
        size[1], size[0], channels, version=1 if run.directory.has_format_1 else DECODER_VERSION
    )


def _recover_high_depth_format(run: StoredRun) -> ImageFormat | None:
    """Return the format of the training images if it has a white level that format 1 omits."""
    source = run.metadata["data"].get("path")
    if not (run.directory.has_format_1 and source and Path(source).is_dir()):
        return None
    image_format = load_dataset(source, run.settings.image_size, version=1).image_format
    return image_format if image_format and image_format.white_level else None


def has_other_scale(run: StoredRun, examples: Array) -> bool:
    """Return whether `examples` are far from the training data in most channels or columns."""
    data = run.metadata["data"]
    values = (examples.reshape(-1, examples.shape[-1]) - data["mean"]) / data["std"]
    is_too_large = np.median(abs(values), axis=0) > _MAX_SCALE_RATIO
    is_too_small = (len(values) > _MAX_SCALE_RATIO) & (values.std(0) < 1 / _MAX_SCALE_RATIO)
    return bool((is_too_large | is_too_small).mean() > 0.5)
