"""Dataset loading by name or by path."""

from pathlib import Path

from flatstep.errors import InputError
from flatstep.experiments.data import downloads
from flatstep.experiments.data.dataset import Dataset
from flatstep.experiments.data.image_directory import load_image_directory
from flatstep.experiments.data.npz import load_npz
from flatstep.experiments.data.official_formats import load_official_format
from flatstep.experiments.data.splits import ensure_test_split
from flatstep.experiments.image_format import DECODER_VERSION

MAX_DEFAULT_IMAGE_SIZE = 64


def load_dataset(
    source: str | Path,
    image_size: int | None = None,
    max_image_size: int = MAX_DEFAULT_IMAGE_SIZE,
    version: int = DECODER_VERSION,
) -> Dataset:
    """Load a dataset, and hold out a test split if it has none.

    Args:
        source: A dataset name or a path. For a directory with a dataset's name, pass ``./name``.
        image_size: The side length to which images in class directories are resized.
        max_image_size: The limit on their side length if `image_size` is None.
        version: The version of the image decoder; see `ImageFormat`.

    Raises:
        InputError: If `source` is missing, corrupt or unsuitable for classification.
    """
    path = _resolve_source(source)
    if path is None:
        data = downloads.load_digits_dataset()
    elif path.is_file() and path.suffix.lower() == ".npz":
        data = load_npz(path)
    elif official_data := load_official_format(path):
        data = official_data
    elif path.is_dir():
        data = load_image_directory(path, image_size, max_image_size, version)
    else:
        raise InputError(f"--data {path} is not an .npz file, a CIFAR archive or a directory.")
    if image_size is not None and data.image_format is None:
        raise InputError(
            f"--image-size applies to class directories and pretrained models, not to {source}."
        )
    return ensure_test_split(_validate_dataset(data, source))


def _resolve_source(source: str | Path) -> Path | None:
    """Return the local path of `source`, after downloading it if necessary; None for digits."""
    names = {name.replace("-", ""): name for name in ("digits", *downloads.SOURCES)}
    key = source.lower().replace("-", "").replace("_", "") if isinstance(source, str) else ""
    path = Path(source).expanduser()
    # Alternative spellings such as "CIFAR-10" are names, unless such a path exists.
    if key in names and (source == names[key] or not path.exists()):
        return None if key == "digits" else downloads.download_dataset(names[key])
    if not source or not path.exists():
        raise InputError(
            f"--data must be {', '.join(names.values())} or a path, and {str(source)!r} is neither."
        )
    return path


def _validate_dataset(data: Dataset, source: str | Path) -> Dataset:
    if len(data.classes) < 2:
        raise InputError(f"{source} has one class, {data.classes[0]!r}; at least 2 are required.")
    for name, split in data.splits.items():
        if not len(split):
            raise InputError(f"The {name} split of {source} is empty.")
        if split.shape[1:] != data.train.shape[1:]:
            raise InputError(
                f"The {name} examples of {source} have shape {split.shape[1:]}, but the "
                f"training examples have shape {data.train.shape[1:]}."
            )
    return data
