"""Datasets as normalized tensors, for benchmarks that have their own training loop."""

import torch
from torch import Tensor

from flatstep.experiments.data.dataset import Split
from flatstep.experiments.data.normalization import Normalization


def convert_split(split: Split, normalization: Normalization) -> tuple[Tensor, Tensor]:
    """Return the float32 NCHW inputs and the labels of `split`."""
    mean, std = torch.tensor(normalization.mean), torch.tensor(normalization.std)
    inputs = (torch.from_numpy(split.inputs) - mean) / std
    return inputs.movedim(-1, 1), torch.from_numpy(split.labels).long()
