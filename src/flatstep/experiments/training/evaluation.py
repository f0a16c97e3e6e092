"""Evaluation of a model on the validation and test splits."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatstep.errors import DivergenceError
from flatstep.experiments.data.batching import BatchReader, compute_batch_slices
from flatstep.experiments.runtime import DistributedContext


class Evaluation(NamedTuple):
    """The mean loss, the accuracy in percent, and the predicted class of each example."""

    loss: float
    accuracy: float
    predictions: Tensor


@torch.no_grad()
def evaluate_split(
    name: str,
    reader: BatchReader,
    compute_logits: Callable[[Tensor, Tensor], Tensor],
    batch_size: int,
    context: DistributedContext,
) -> Evaluation:
    """Evaluate the split `name` on all ranks. `compute_logits` takes the batches of `reader`.

    Raises:
        DivergenceError: If the loss is not finite.
    """
    total = torch.zeros((), device=context.device)
    predictions = torch.zeros_like(reader.labels)
    for rows in compute_batch_slices(len(reader), batch_size)[context.rank :: context.world_size]:
        inputs, labels = reader.read_batch(rows)
        logits = compute_logits(inputs, labels)
        total += F.cross_entropy(logits, labels, reduction="sum")
        predictions[rows] = logits.argmax(1)
    if not math.isfinite(loss := context.all_reduce_sum(total).item()):
        raise DivergenceError(f"The {name} loss is {loss}.")
    correct_count = int((context.all_reduce_sum(predictions) == reader.labels).sum())
    return Evaluation(loss / len(reader), 100 * correct_count / len(reader), predictions)


def find_norm_layers(model: nn.Module) -> list[Any]:
    """Return the layers of `model` that can have running statistics."""
    return [layer for layer in model.modules() if hasattr(layer, "track_running_stats")]


@torch.no_grad()
def recompute_batch_norm(
    model: nn.Module, batches: Iterable[Tensor], run_forward: Callable[[Tensor], object]
) -> None:
    """Replace the running statistics of `model` with their means over `batches`.

    Unlike torch's ``update_bn``, this keeps the statistics of frozen layers.
    """
    layers = find_norm_layers(model.train())
    momenta = [layer.momentum for layer in layers]
    for count, batch in enumerate(batches if layers else (), 1):
        for layer in layers:
            layer.momentum = 1 / count
        run_forward(batch)
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
