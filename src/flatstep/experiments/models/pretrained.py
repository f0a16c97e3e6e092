"""Pretrained models from timm, which is an optional dependency."""

import difflib
import importlib
import statistics
from functools import cache
from typing import Any

from torch import nn

from flatstep.engine.rng_state import preserve_rng_state
from flatstep.errors import InputError
from flatstep.experiments.config import PRETRAINED_PREFIX


def get_config(hub_name: str) -> Any:
    """Return timm's configuration of `hub_name`. This requires no download.

    Raises:
        InputError: If timm is not installed, or has no such model.
    """
    timm, name = _import_timm(hub_name), hub_name.removeprefix(PRETRAINED_PREFIX)
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        config = None
    if config is None or not config.has_weights:
        matches = difflib.get_close_matches(name, timm.list_pretrained(), 1)
        suggestion = f" Did you mean {PRETRAINED_PREFIX}{matches[0]}?" if matches else ""
        raise InputError(f"timm {timm.__version__} has no pretrained model {name!r}.{suggestion}")
    return config


def get_image_size(hub_name: str) -> int:
    """Return the side length of the images on which the model was trained."""
    return int(get_config(hub_name).input_size[-1])


def get_pixel_statistics(hub_name: str, channels: int) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation that the model expects, on a scale of 0 to 255."""
    config = get_config(hub_name)
    mean, std = ([255 * value for value in values] for values in (config.mean, config.std))
    return (mean, std) if channels == 3 else ([statistics.fmean(mean)], [statistics.fmean(std)])


@cache
def measure_weight_scale(hub_name: str) -> float:
    """Return the median, over the pretrained weight matrices, of their root mean square.

    It differs between models by a factor of 7, and AdamW's updates do not scale with it.
    """
    with preserve_rng_state():
        model = build_pretrained_model(hub_name, get_config(hub_name).input_size, 2)
    matrices = (param.detach() for param in model.parameters() if param.dim() > 1)
    return statistics.median(float(matrix.square().mean().sqrt()) for matrix in matrices)


def build_pretrained_model(
    hub_name: str, input_shape: tuple[int, ...], num_classes: int, *, load_weights: bool = True
) -> nn.Module:
    """Build the model with a new head.

    Raises:
        InputError: If the weights cannot be downloaded.
    """
    config, (channels, *size) = get_config(hub_name), input_shape
    options = {"in_chans": channels, "num_classes": num_classes, "pretrained": load_weights}
    if config.fixed_input_size and tuple(size) != config.input_size[1:]:
        options["img_size"] = size[0]
    name = hub_name.removeprefix(PRETRAINED_PREFIX)
    try:
        model: nn.Module = _import_timm(hub_name).create_model(name, **options)
    except (OSError, RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot load --model {hub_name}: {error}") from error
    # timm keeps the pretrained head if the number of classes happens to be the same.
    for param in get_head_parameters(model):
        nn.init.zeros_(param)
    return model


def get_head_parameters(model: Any) -> list[nn.Parameter]:
    """Return the parameters of the last layer of a timm model's classifiers."""
    heads = model.get_classifier()  # distilled models return two
    last_layers = (
        [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
        for head in (heads if isinstance(heads, tuple) else [heads])
    )
    return [param for layer in last_layers for param in layer.parameters()]


def _import_timm(hub_name: str) -> Any:
    try:
        return importlib.import_module("timm")
    except ImportError as error:
        raise InputError(
            f"--model {hub_name} requires flatstep's timm extra: pip install timm"
        ) from error
