"""The batches of one run on one rank."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from flatstep.engine.rng_state import derive_seed
from flatstep.errors import InputError
from flatstep.experiments.data.augmentation import Augmentation, AugmentationParameters
from flatstep.experiments.data.batching import BatchReader, BatchTransform, compute_batch_slices
from flatstep.experiments.data.builder import PreparedDataset
from flatstep.experiments.runtime import DistributedContext

StoredBatch = tuple[Tensor, Tensor, AugmentationParameters]
"""The arguments of `BatchTransform`."""


class BatchLoader:
    """Shuffles the training split, and divides it into batches and micro-batches.

    Attributes:
        transform: Converts stored batches to the model's inputs and targets.
        batch_size: The number of examples in a full batch, summed over the ranks.
        batch_slices: The batches of an epoch, as slices of the shuffled training split.
        micro_batch_size: The number of examples in one forward pass of training.
        pixels_per_epoch: The number of pixels that this rank processes in an epoch.
        evaluation_readers: The validation split, if any, and the test split.
    """

    def __init__(self, prepared: PreparedDataset, context: DistributedContext) -> None:
        settings, data, world_size = prepared.settings, prepared.data, context.world_size
        assert settings.batch_size is not None
        self._settings, self._context = settings, context
        self.batch_size = min(settings.batch_size, len(data.train))
        if self.batch_size < world_size * settings.accumulate:
            raise InputError(
                f"--batch-size ({settings.batch_size}) and the number of training examples "
                f"({len(data.train)}) must each be at least the world size ({world_size}) times "
                f"--accumulate ({settings.accumulate})."
            )
        self.evaluation_readers = {
            k: BatchReader(v, context.device) for k, v in data.splits.items()
        }
        self._reader = self.evaluation_readers.pop("train")
        self._augmentation = Augmentation(settings, data.input_shape[1:], prepared.input_shape[1:])
        self.transform = BatchTransform(self._augmentation, prepared.normalization, context.device)
        self.batch_slices = compute_batch_slices(len(data.train), settings.batch_size, world_size)
        self.micro_batch_size = math.ceil(self.batch_size / world_size / settings.accumulate)
        self.evaluation_batch_size = 2 * settings.batch_size // settings.accumulate
        self.pixels_per_epoch = len(data.train) * math.prod(prepared.input_shape[1:]) // world_size

    def iter_batches(self, epoch_index: int) -> Iterator[tuple[StoredBatch, float]]:
        """Yield this rank's part of each batch, with the weight of its mean loss."""
        context, count = self._context, len(self._reader)
        rng = torch.Generator().manual_seed(
            derive_seed(self._settings.seed, "batches", epoch_index)
        )
        permutation = torch.randperm(count, generator=rng).to(self._reader.index_device)
        parameters = self._sample_parameters(count, rng)
        for global_rows in self.batch_slices:
            rows = context.get_local_slice(global_rows)
            # DDP averages over the ranks, whose local batch sizes can differ by one.
            size, global_size = (s.stop - s.start for s in (rows, global_rows))
            batch_parameters = {name: values[rows] for name, values in parameters.items()}
            batch = (*self._reader.read_batch(permutation[rows]), batch_parameters)
            yield batch, size * context.world_size / global_size

    def iter_micro_batches(self) -> Iterator[Tensor]:
        """Yield the model's inputs in the forward passes of the first epoch."""
        for batch, _ in self.iter_batches(0):
            inputs, _ = self.transform(*batch)
            yield from (inputs[rows] for rows in self.divide_batch(len(inputs)))

    def divide_batch(self, size: int) -> list[slice]:
        """Return the micro-batches of a batch of `size` examples. A smaller batch has fewer."""
        count = min(self._settings.accumulate, math.ceil(size / self.micro_batch_size))
        count = max(1, min(count, size // min(2, self.micro_batch_size)))  # batch norm requires 2
        bounds = [size * index // count for index in range(count + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def get_fixed_batch(self, size: int) -> tuple[Tensor, Tensor]:
        """Return `size` training examples without augmentation. They depend only on the split."""
        permutation = torch.randperm(len(self._reader), generator=torch.Generator().manual_seed(0))
        indices = permutation[:size].to(self._reader.index_device)
        return self.transform(*self._reader.read_batch(indices))

    def sample_batch(self) -> tuple[Tensor, Tensor]:
        """Sample an augmented training batch with replacement, using the global RNG."""
        size = self.batch_size // self._context.world_size
        indices = torch.randint(len(self._reader), (size,)).to(self._reader.index_device)
        return self.transform(
            *self._reader.read_batch(indices), self._sample_parameters(size, None)
        )

    def _sample_parameters(self, count: int, rng: torch.Generator | None) -> AugmentationParameters:
        parameters = self._augmentation.sample_parameters(count, rng)
        return {name: values.to(self._context.device) for name, values in parameters.items()}
