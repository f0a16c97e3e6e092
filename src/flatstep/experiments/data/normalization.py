"""The statistics with which inputs are standardized."""

from dataclasses import dataclass

import torch

from flatstep.experiments.data.dataset import Split


@dataclass(frozen=True)
class Normalization:
    """Per-channel or per-column statistics. Inputs are normalized to ``(value - mean) / std``."""

    mean: list[float]
    std: list[float]

    @classmethod
    def from_split(cls, split: Split) -> "Normalization":
        """Compute the statistics of `split` in one pass. A constant channel gets `std` 1."""
        # Subtracting an example avoids cancellation if the mean is large relative to the spread.
        offset = torch.from_numpy(split.read_inputs(slice(1))).flatten(0, -2)[0].double()
        # Reduce whole image rows first, because 3 channels are too few to vectorize.
        row_shape = split.shape[2:] or split.shape[1:]
        row_offset, row_count = offset.expand(row_shape).flatten(), 0
        sums = torch.zeros(2, len(row_offset), dtype=torch.float64)
        for chunk in split.iter_chunks():
            rows = torch.from_numpy(chunk).view(-1, len(row_offset)).double().sub_(row_offset)
            sums[0] += rows.sum(0)
            sums[1] += rows.square_().sum(0)
            row_count += len(rows)
        mean, mean_square = sums.view(2, -1, len(offset)).mean(1) / row_count
        std = (mean_square - mean.square()).sqrt()
        return cls((offset + mean).tolist(), std.where(std > 0, 1.0).tolist())
