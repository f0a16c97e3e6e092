"""The training loss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatstep.experiments.config import Settings


def compute_logits(model: nn.Module, inputs: Tensor, settings: Settings) -> Tensor:
    """Run `model` in the precision of `settings`, and return float32 logits."""
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=settings.precision == "bf16"):
        logits: Tensor = model(inputs)
    return logits.float()


def compute_loss(logits: Tensor, targets: Tensor, settings: Settings) -> Tensor:
    """Return the mean cross-entropy for `targets`, which are labels or class probabilities."""
    return F.cross_entropy(logits, targets, label_smoothing=settings.label_smoothing or 0.0)


def count_correct(logits: Tensor, targets: Tensor) -> Tensor:
    """Count the predictions that equal the label, or the most probable class of `targets`."""
    return (logits.argmax(1) == (targets.argmax(1) if targets.dim() == 2 else targets)).sum()


def compute_min_loss(settings: Settings, logit_count: int) -> float | None:
    """Return the entropy of a smoothed label, below which the loss cannot fall; or None."""
    if not (smoothing := settings.label_smoothing):
        return None
    other_probability = smoothing / logit_count
    probabilities = [1 - smoothing + other_probability] + [other_probability] * (logit_count - 1)
    return -math.fsum(probability * math.log(probability) for probability in probabilities)
