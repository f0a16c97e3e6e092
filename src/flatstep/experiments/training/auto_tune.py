"""Hyperparameter selection for ``--auto``."""

__lazy_modules__ = ["flatstep.diagnostics"]

import logging
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from flatstep.diagnostics import suggest_settings
from flatstep.errors import InputError
from flatstep.experiments.config import AUTO_TUNED_SETTINGS, Settings

_logger = logging.getLogger(__name__)

# Limits on the gradient evaluations: relative to those of the run, and absolute.
_BUDGET_FRACTION, _MAX_BUDGET = 0.1, 10


def select_hyperparameters(
    settings: Settings, model: nn.Module, loss_fn: Callable[[], Tensor], step_count: int
) -> tuple[dict[str, float], int]:
    """Return values for `AUTO_TUNED_SETTINGS`, and the number of gradient evaluations used."""
    defaults = replace(settings, auto=False).with_defaults()
    values = {name: getattr(defaults, name) for name in AUTO_TUNED_SETTINGS}
    perturbed_count = int(step_count * (1 - (settings.start or 0))) // (settings.every or 1)
    budget = min(_MAX_BUDGET, int(_BUDGET_FRACTION * (step_count + perturbed_count)))
    if budget < 2:
        _logger.info("--auto uses the defaults, because the run has only %d steps", step_count)
        return values, 0
    try:
        suggestion = suggest_settings(
            loss_fn, model, momentum=settings.momentum or 0, budget=budget
        )
    except (FloatingPointError, ValueError) as error:
        raise InputError(f"--auto cannot measure this model: {error}") from error
    values |= {"rho": suggestion.rho, "h0": suggestion.curvature.h0, "h1": suggestion.curvature.h1}
    if settings.base == "sgd":  # AdamW's update is invariant to the gradient's magnitude
        values["lr"] = suggestion.lr
    return values, suggestion.gradient_evaluations
