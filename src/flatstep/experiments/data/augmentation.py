"""Data augmentation of whole batches on the device.

Random parameters are sampled on the host for a whole epoch. Applying them is deterministic, so it
can be part of a CUDA graph.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flatstep.experiments.config import Settings

AugmentationParameters = dict[str, Tensor]
"""For each active transform, a tensor with one row per example."""

_MIN_CROP_AREA, _MAX_CROP_ASPECT_RATIO = 0.5, 4 / 3


@dataclass(frozen=True)
class Augmentation:
    """The transforms that `settings` selects.

    Attributes:
        stored_size: The (height, width) of the stored images.
        output_size: The (height, width) of the model's inputs.
    """

    settings: Settings
    stored_size: tuple[int, ...]
    output_size: tuple[int, ...]

    @property
    def padding(self) -> int:
        """The largest shift of a random crop, in pixels."""
        return max(1, min(self.stored_size) // 8)

    def sample_parameters(self, count: int, rng: torch.Generator | None) -> AugmentationParameters:
        """Sample the parameters of `count` examples from `rng`, or else the global generator."""
        settings, parameters = self.settings, {}
        augment = settings.augment or "none"
        flip_choices = 1 + augment.endswith("-flip")
        if augment.startswith("crop"):
            rows = torch.randint(2 * self.padding + 1, (count, 3), generator=rng)
            rows[:, 2] = torch.randint(flip_choices, (count,), generator=rng)
            parameters["crop"] = rows
        elif augment.startswith("resized-crop"):
            parameters["resized_crop"] = _sample_affine_maps(count, flip_choices, rng)
        if settings.cutout:
            uniform = torch.rand(count, 3, generator=rng)
            corners = (
                uniform[:, :2] * torch.tensor(self.output_size)
            ).long() - settings.cutout // 2
            is_applied = uniform[:, 2:] < settings.cutout_probability
            parameters["cutout"] = corners.where(is_applied, -settings.cutout)
        if settings.mixup:
            # torch's Beta distribution does not accept a generator.
            beta_rng = np.random.default_rng(int(torch.randint(1 << 62, (), generator=rng)))
            weights = torch.from_numpy(beta_rng.beta(settings.mixup, settings.mixup, count))
            parameters["mixup"] = weights.minimum(1 - weights).float()
        return parameters

    def apply_crop(self, images: Tensor, rows: Tensor) -> Tensor:
        """Shift and flip NHWC `images` by `rows` of (top, left, is flipped). Padding is 0."""
        count, height, width, _ = images.shape
        top, left, is_flipped = rows.unbind(1)
        padded = F.pad(images, (0, 0, *[self.padding] * 4))
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        crops = windows[torch.arange(count, device=images.device), top, left]
        return torch.where(is_flipped.bool().view(-1, 1, 1, 1), crops.flip(2), crops)

    def apply_resized_crop(self, images: Tensor, rows: Tensor) -> Tensor:
        """Resample NCHW `images` in the regions that `rows` of (x and y scale, center) define."""
        height, width = (
            torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
            for side in self.output_size
        )
        x_scale, y_scale, x_center, y_center = rows.T[..., None, None]
        grid = torch.broadcast_tensors(
            width * x_scale + x_center, height[:, None] * y_scale + y_center
        )
        # Bilinear sampling would blur the training images relative to the evaluated ones.
        return F.grid_sample(images, torch.stack(grid, 3), "bicubic", "border", False)

    def apply_cutout(self, images: Tensor, corners: Tensor) -> Tensor:
        """Set a square of each NCHW image to 0, which is the mean after normalization."""
        rows, columns = (
            torch.arange(side, device=images.device) - start[:, None]
            for side, start in zip(self.output_size, corners.T, strict=True)
        )
        rows, columns = ((v >= 0) & (v < (self.settings.cutout or 0)) for v in (rows, columns))
        return images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)


def apply_mixup(values: Tensor, weights: Tensor) -> Tensor:
    """Blend each row of `values` with the preceding one, which has the weight in `weights`."""
    return values.lerp(values.roll(1, 0), weights.view(-1, *[1] * (values.dim() - 1)))


def _sample_affine_maps(count: int, flip_choices: int, rng: torch.Generator | None) -> Tensor:
    uniform = torch.rand(4, count, generator=rng)
    area = _MIN_CROP_AREA + (1 - _MIN_CROP_AREA) * uniform[0]
    aspect_ratio = ((2 * uniform[1] - 1) * math.log(_MAX_CROP_ASPECT_RATIO)).exp()
    scales = torch.stack([area * aspect_ratio, area / aspect_ratio]).sqrt().clamp_max(1)
    centers = (2 * uniform[2:] - 1) * (1 - scales)
    scales[0] *= 1 - 2 * torch.randint(flip_choices, (count,), generator=rng)
    return torch.cat([scales, centers]).T.contiguous()
