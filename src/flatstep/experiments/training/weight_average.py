"""The exponential moving average of a model's weights."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """A copy of a model, whose parameters and buffers are the moving average of the original's.

    Attributes:
        model: The copy.
    """

    def __init__(self, source: nn.Module, decay: float) -> None:
        self.model, self._source, self._decay = deepcopy(source), source, decay

    @torch.no_grad()
    def update_weights(self, step_count: int) -> None:
        """Include the weights after `step_count` steps."""
        averaged, current = [], []
        for target, source in zip(*map(_list_tensors, (self.model, self._source)), strict=True):
            if target.is_floating_point():
                averaged.append(target)
                current.append(source)
            elif target.dim():  # scalar integers are step counters, which evaluation does not read
                target.copy_(source)
        # A lower decay in the first steps removes the initial weights from the average.
        decay = min(self._decay, step_count / (step_count + 9))
        get_ema_multi_avg_fn(decay)(averaged, current, None)


def _list_tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
