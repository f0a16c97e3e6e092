"""Preparation of a run's dataset, and resolution of the settings that depend on it."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch

from flatstep.errors import InputError
from flatstep.experiments.config import Settings, format_flag
from flatstep.experiments.data import MAX_DEFAULT_IMAGE_SIZE, load_dataset
from flatstep.experiments.data.dataset import Dataset
from flatstep.experiments.data.normalization import Normalization
from flatstep.experiments.data.splits import build_splits, subsample_dataset
from flatstep.experiments.image_format import DECODER_VERSION
from flatstep.experiments.models import pretrained
from flatstep.experiments.models.factory import resolve_model_factory
from flatstep.experiments.runtime import get_native_precision

_MIN_RESNET_IMAGE_SIZE = 16

# The arguments of `load_dataset`.
_Source = tuple[str | Path, int | None, int, int]


@dataclass(frozen=True)
class PreparedDataset:
    """The inputs of a `Trainer`.

    Attributes:
        settings: The settings, with all defaults resolved.
        data: The dataset after subsampling, splitting and label noise.
        checksum: The SHA-256 digest of the dataset before those transformations.
        normalization: The statistics of the training split, or those of the pretrained model.
    """

    settings: Settings
    data: Dataset
    checksum: str
    normalization: Normalization

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one model input."""
        return self.settings.get_input_shape(self.data.input_shape)


class DatasetBuilder:
    """Prepares datasets, and caches the most recent one for consecutive runs."""

    def __init__(self) -> None:
        self._load_cached = lru_cache(1)(load_dataset)
        self._split_cached = lru_cache(1)(self._split_dataset)

    def prepare_dataset(
        self, settings: Settings, device: torch.device, stored_checksum: str | None = None
    ) -> PreparedDataset:
        """Load and split the dataset of `settings`.

        Args:
            settings: The settings, whose defaults are resolved.
            device: The device, which determines the default precision.
            stored_checksum: The data checksum of the run to continue. If only version 1 of the
                image decoder gives that checksum, that version is used.
        """
        if settings.model is not None:
            resolve_model_factory(settings.model)  # fail before the slow loading
        sizes = settings.image_size, MAX_DEFAULT_IMAGE_SIZE
        if hub_name := settings.model if settings.is_pretrained else None:
            settings = settings.with_defaults(image_size=pretrained.get_image_size(hub_name))
            sizes = None, settings.image_size or 0
        source: _Source = settings.data, *sizes, DECODER_VERSION
        full_data = self._load_cached(*source)
        if full_data.image_format and stored_checksum not in (None, full_data.checksum):
            previous = self._load_cached(settings.data, *sizes, 1)
            if previous.checksum == stored_checksum:
                full_data, source = previous, (settings.data, *sizes, 1)
        settings = _resolve_defaults(settings, full_data, device)
        split_options = settings.examples, settings.validation, settings.label_noise, settings.seed
        data, normalization = self._split_cached(source, hub_name, *split_options)
        return PreparedDataset(settings, data, full_data.checksum, normalization)

    def _split_dataset(
        self,
        source: _Source,
        hub_name: str | None,
        max_examples: int | None,
        validation_fraction: float | None,
        label_noise: float,
        seed: int,
    ) -> tuple[Dataset, Normalization]:
        data = subsample_dataset(self._load_cached(*source), max_examples)
        data = build_splits(data, validation_fraction, label_noise, seed)
        channels = data.input_shape[0]
        if hub_name and data.train.storage.dtype == "uint8" and channels in (1, 3):
            return data, Normalization(*pretrained.get_pixel_statistics(hub_name, channels))
        return data, Normalization.from_split(data.train)


def _resolve_defaults(settings: Settings, data: Dataset, device: torch.device) -> Settings:
    channels, *spatial_shape = data.input_shape
    if not spatial_shape:
        _validate_tabular_settings(settings)
    side = min(spatial_shape, default=0)
    if settings.cutout and settings.cutout > (input_side := settings.image_size or side):
        raise InputError(f"--cutout {settings.cutout} exceeds the image size, {input_side}.")
    use_resnet = side >= _MIN_RESNET_IMAGE_SIZE
    is_large = side > MAX_DEFAULT_IMAGE_SIZE and settings.recipe == "standard"
    augment = "resized-crop-flip" if settings.is_pretrained or is_large else "crop-flip"
    uses_default_lr = settings.is_pretrained and settings.lr is None
    return settings.with_defaults(
        weight_scale=pretrained.measure_weight_scale(str(settings.model))
        if uses_default_lr
        else None,
        model="resnet20" if use_resnet else "mlp",
        augment=augment if use_resnet and channels == 3 else "none",
        precision=get_native_precision(device),
        validation=0.1 if data.validation is None else None,
    )


def _validate_tabular_settings(settings: Settings) -> None:
    uses_images = {
        "augment": settings.augment not in (None, "none"),
        "cutout": settings.cutout,
        "model": settings.is_pretrained,
    }
    if name := next((name for name, is_used in uses_images.items() if is_used), None):
        raise InputError(
            f"{format_flag(name)} {getattr(settings, name)} requires images, but --data "
            f"{settings.data} is tabular."
        )
