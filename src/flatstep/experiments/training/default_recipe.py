"""The choice of the recipe for a single run that does not name one."""

import logging
from pathlib import Path

from flatstep.engine.rng_state import preserve_rng_state
from flatstep.experiments.config import Settings
from flatstep.experiments.data.builder import PreparedDataset
from flatstep.experiments.models.factory import RESNET_FACTORIES, build_model
from flatstep.experiments.registry import METHOD_OPTION_NAMES
from flatstep.experiments.training.run_directory import RunDirectory
from flatstep.experiments.training.run_metadata import (
    compute_architecture_digest,
    get_default_directory,
)

_HYPERPARAMETERS = {*METHOD_OPTION_NAMES, "auto"} - {"measure_every"}
_logger = logging.getLogger(__name__)


def uses_standard_recipe(
    settings: Settings, prepared: PreparedDataset, out: str | Path | None
) -> bool:
    """Return whether the run of the user's `settings` defaults to the standard recipe.

    Args:
        settings: The settings before the defaults are resolved.
        prepared: The run in the plain recipe.
        out: The run directory, or None for the default.
    """
    model = prepared.settings.model
    if settings.recipe or model not in RESNET_FACTORIES or settings.base == "adamw":
        return False
    if settings.changed().keys() & _HYPERPARAMETERS:
        return False
    if not out:
        with preserve_rng_state():
            network = build_model(str(model), prepared.input_shape, len(prepared.data.classes))
        out = get_default_directory(prepared, compute_architecture_digest(network))
    if is_format_1_run := RunDirectory(Path(out).expanduser()).has_format_1:
        _logger.info("The stored run keeps --recipe plain. For a new one, pass --recipe standard.")
    return not is_format_1_run
