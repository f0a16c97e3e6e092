"""Construction of a run's optimizer and schedules from its settings."""

import math
import pkgutil
from typing import Any

import torch
from torch import nn

from flatstep.engine.optimizer import Method
from flatstep.errors import InputError
from flatstep.experiments.config import Settings
from flatstep.experiments.models import pretrained
from flatstep.experiments.registry import METHODS
from flatstep.methods.parameter_filters import norm_parameters

# These method options are not constructor arguments.
_TRAINER_OPTIONS = {"lr", "rho_schedule", "aim"}
# The step schedule multiplies the learning rate by the factor at each fraction of the run.
_STEP_MILESTONES, _STEP_FACTOR = (0.3, 0.6, 0.8), 0.2


def build_optimizer(
    settings: Settings, model: nn.Module, step_count: int, trainer: object
) -> Method:
    """Build the optimizer that `settings` specifies for a run of `step_count` steps.

    Raises:
        InputError: If ``perturb="norm"`` and `model` has no normalization layers.
    """
    parameters = norm_parameters(model) if settings.perturb == "norm" else None
    if parameters == []:
        raise InputError(
            f"--perturb norm requires normalization layers, and {settings.model} has none."
        )
    entry, rho = METHODS[settings.method], settings.rho or 0
    options = {name: getattr(settings, name) for name in entry.defaults.keys() - _TRAINER_OPTIONS}
    options["rho"] = lambda step: rho * _evaluate_schedule(settings.rho_schedule, step / step_count)
    options |= {"start": round((settings.start or 0) * step_count), "perturb": parameters}
    options = entry.convert_options(trainer, per_micro_batch=settings.per_micro_batch, **options)
    factory: type[Method] = pkgutil.resolve_name(f"flatstep.methods.{entry.factory}")
    try:
        return factory(_build_base(settings, model), model, **options)
    except ValueError as error:
        raise InputError(f"--method {settings.method}: {error}") from error


def _build_base(settings: Settings, model: nn.Module) -> torch.optim.Optimizer:
    head = pretrained.get_head_parameters(model) if settings.is_pretrained else []
    head_ids = set(map(id, head))
    body = [param for param in model.parameters() if id(param) not in head_ids]
    groups = [{"params": params} for params in (body, head) if params]
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.base == "adamw":
        return torch.optim.AdamW(groups, **options, fused=True)
    # With the fused kernel, a step does not wait for the device.
    options["fused" if settings.capture or body[0].is_cuda else "foreach"] = True
    return torch.optim.SGD(groups, momentum=settings.momentum or 0.0, **options)


def set_learning_rate(
    optimizer: torch.optim.Optimizer, settings: Settings, step_index: int, steps_per_epoch: int
) -> None:
    """Set the scheduled learning rates for the zero-based step `step_index`."""
    assert settings.lr is not None
    assert settings.epochs is not None
    progress, warmup_factor = step_index // steps_per_epoch / settings.epochs, 1.0
    if settings.warmup:
        step_count = settings.epochs * steps_per_epoch
        progress = step_index / step_count
        warmup_factor = min(1, (step_index + 1) / (settings.warmup * step_count))
    factor = warmup_factor * _evaluate_schedule(settings.schedule, progress)
    for group, lr in zip(optimizer.param_groups, (settings.lr, settings.head_lr), strict=False):
        group["lr"] = (lr or settings.lr) * factor


def _evaluate_schedule(schedule: str | None, progress: float) -> float:
    if schedule == "step":
        return _STEP_FACTOR ** sum(progress >= milestone for milestone in _STEP_MILESTONES)
    return (1 + math.cos(math.pi * progress)) / 2 if schedule == "cosine" else 1.0
