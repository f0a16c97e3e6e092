"""The statistics of the steps of one epoch."""

import math
from typing import Any

import torch
from torch import Tensor

from flatstep.engine.scalars import get_scalar_dtype
from flatstep.engine.statistics import MEASUREMENT_NAMES, StepRecord
from flatstep.errors import DivergenceError
from flatstep.experiments.runtime import DistributedContext

# The fields of `StepRecord` that are averaged, by their name in the history.
_AVERAGED_FIELDS = {"train_loss": "loss"} | {n: n for n in ("step_size", "radius", "grad_norm")}
_COLUMN_COUNTS = [1, 1, len(_AVERAGED_FIELDS), len(MEASUREMENT_NAMES)]


class StepLog:
    """One row per step, in a table on the device that is read once, at the end of the epoch.

    Retaining each step's small tensors instead would fragment the heap, by megabytes per step.
    """

    def __init__(self, batch_slices: list[slice], context: DistributedContext) -> None:
        self._batch_sizes = torch.tensor([rows.stop - rows.start for rows in batch_slices])
        self._context, dtype = context, get_scalar_dtype(context.device)
        shape = len(batch_slices), sum(_COLUMN_COUNTS)
        self._table = torch.full(shape, math.nan, dtype=dtype, device=context.device)

    def record_step(self, index: int, record: StepRecord, correct_count: Tensor) -> None:
        """Write row `index`. Its measurements remain NaN if the step was not measured."""
        averaged = (getattr(record, name) for name in _AVERAGED_FIELDS.values())
        values = [record.skipped, correct_count, *averaged, *record.measurements.values()]
        self._table[index, : len(values)] = torch.stack(values)

    def compute_metrics(self) -> dict[str, Any]:
        """Return the training metrics of `EpochMetrics`, over the steps that were not skipped.

        Raises:
            DivergenceError: If all steps were skipped.
        """
        correct_total = int(self._context.all_reduce_sum(self._table[:, 1].long().sum()))
        skipped, _, averaged, measured = self._table.cpu().double().split(_COLUMN_COUNTS, 1)
        is_applied = skipped[:, 0] == 0
        if not len(sizes := self._batch_sizes[is_applied]):
            raise DivergenceError(
                "All steps of an epoch were skipped: a loss or a gradient was not finite."
            )
        means = [float((column * sizes).sum() / sizes.sum()) for column in averaged[is_applied].T]
        metrics = dict(zip(_AVERAGED_FIELDS, means, strict=True))
        if len(measured := measured[is_applied & measured.isfinite().all(1)]):
            metrics |= zip(MEASUREMENT_NAMES, measured.mean(0).tolist(), strict=True)
        accuracy = 100 * correct_total / int(self._batch_sizes.sum())
        return metrics | {"train_accuracy": accuracy, "skipped_steps": len(is_applied) - len(sizes)}
