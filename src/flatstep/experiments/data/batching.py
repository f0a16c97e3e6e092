"""Batches on the training device: reading, augmentation and normalization."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flatstep.experiments.data.augmentation import (
    Augmentation,
    AugmentationParameters,
    apply_mixup,
)
from flatstep.experiments.data.dataset import Split
from flatstep.experiments.data.normalization import Normalization

_MAX_DEVICE_MEMORY_FRACTION = 0.1


class BatchReader:
    """Reads batches of a split onto a device, in their stored dtype and layout.

    On a CUDA device, a split that takes a small part of the free memory is copied there once.

    Attributes:
        labels: All labels, on the device.
        index_device: The device on which `read_batch` expects indices.
    """

    def __init__(self, split: Split, device: torch.device) -> None:
        self._split, self._inputs = split, None
        self.labels = torch.from_numpy(split.labels.astype(np.int64)).to(device)
        self.index_device = torch.device("cpu")
        nbytes = math.prod(split.shape) * split.storage.itemsize
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        if nbytes < _MAX_DEVICE_MEMORY_FRACTION * free:
            chunks = [torch.from_numpy(chunk).to(device) for chunk in split.iter_chunks()]
            self._inputs, self.index_device = torch.cat(chunks), device

    def __len__(self) -> int:
        return len(self.labels)

    def read_batch(self, indices: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return the inputs and the labels at `indices`."""
        if self._inputs is not None:
            return self._inputs[indices], self.labels[indices]
        device, index = (
            self.labels.device,
            indices if isinstance(indices, slice) else indices.numpy(),
        )
        arrays = self._split.read_inputs(index), self._split.labels[index].astype(np.int64)
        inputs, labels = (
            tensor.pin_memory().to(device, non_blocking=True)
            if device.type == "cuda"
            else tensor.to(device)
            for tensor in map(torch.from_numpy, arrays)
        )
        return inputs, labels


class BatchTransform:
    """Converts stored examples to a model's float32 inputs, which are NCHW for images.

    Attributes:
        memory_format: The format of the inputs that it returns.
        logit_count: The number of columns of mixup's targets.
    """

    def __init__(
        self, augmentation: Augmentation, normalization: Normalization, device: torch.device
    ) -> None:
        self.augmentation = augmentation
        self.memory_format, self.logit_count = torch.contiguous_format, 0
        # Expand the statistics to a full image row, because 3 channels are too few to vectorize.
        shape = (*augmentation.stored_size[1:], -1)
        self._mean = torch.tensor(normalization.mean, device=device).expand(shape).contiguous()
        self._std = torch.tensor(normalization.std, device=device).expand(shape).contiguous()

    def __call__(
        self, inputs: Tensor, labels: Tensor, parameters: AugmentationParameters | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets: `labels`, or class probabilities with mixup."""
        augmentation, parameters = self.augmentation, parameters or {}
        if "crop" in parameters:
            inputs = augmentation.apply_crop(inputs, parameters["crop"])
        inputs = inputs.to(torch.float32, copy=True).sub_(self._mean).div_(self._std).movedim(-1, 1)
        if "resized_crop" in parameters:
            inputs = augmentation.apply_resized_crop(inputs, parameters["resized_crop"])
        elif augmentation.stored_size != augmentation.output_size:
            inputs = resize_images(inputs, augmentation.output_size)
        if "cutout" in parameters:
            inputs = augmentation.apply_cutout(inputs, parameters["cutout"])
        if "mixup" in parameters:
            one_hot = labels[:, None] == torch.arange(self.logit_count, device=labels.device)
            inputs, labels = (
                apply_mixup(v.float(), parameters["mixup"]) for v in (inputs, one_hot)
            )
        return inputs.contiguous(memory_format=self.memory_format), labels


def resize_images(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize float NCHW `images` to (height, width)."""
    resized: Tensor = F.interpolate(images, size, mode="bilinear", antialias=True)
    return resized


def compute_batch_slices(count: int, batch_size: int, world_size: int = 1) -> list[slice]:
    """Partition `count` examples into consecutive batches, avoiding a very small last batch."""
    starts = list(range(0, count, batch_size))
    if len(starts) > 1:
        # The gradient of a very small batch has high variance, and evaluation follows directly.
        if count - starts[-1] < batch_size / 4:
            starts[-1] = (starts[-2] + count + 1) // 2
        if count - starts[-1] < min(2 * world_size, batch_size):  # batch norm requires 2 per rank
            starts.pop()
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], count], strict=True)]
