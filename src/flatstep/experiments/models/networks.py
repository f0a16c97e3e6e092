"""The built-in networks. Submodule attribute names are keys in stored state dicts."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from flatstep.experiments.models import fused_batch_norm


def build_mlp(input_shape: tuple[int, ...], num_classes: int, width: int = 256) -> nn.Module:
    """Build a multilayer perceptron with two hidden layers of `width` units."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), width),
        nn.ReLU(inplace=True),
        nn.Linear(width, width),
        nn.ReLU(inplace=True),
        nn.Linear(width, num_classes),
    )


def build_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build two strided convolutions with batch norm, followed by a hidden linear layer."""
    channels, *spatial_shape = input_shape
    return nn.Sequential(
        _build_conv_norm(channels, 16, stride=2),
        nn.ReLU(inplace=True),
        _build_conv_norm(16, 32, stride=2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(32 * math.prod(math.ceil(side / 4) for side in spatial_shape), 128),
        nn.ReLU(inplace=True),
        nn.Linear(128, num_classes),
    )


class VisionTransformer(nn.Module):
    """A small vision transformer: 16 patches, two pre-norm encoder layers and mean pooling."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, width: int = 64) -> None:
        super().__init__()
        channels, *spatial_shape = input_shape
        patch_size: Any = tuple(max(1, side // 4) for side in spatial_shape) or (1, 1)
        self.embed = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        patch_count = math.prod(map(operator.floordiv, spatial_shape, patch_size))
        self.positions = nn.Parameter(0.02 * torch.randn(patch_count, width))
        layer = partial(nn.TransformerEncoderLayer, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.Sequential(*(layer(width, 4, 2 * width) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_classes))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x).flatten(2).transpose(1, 2) + self.positions
        with sdpa_kernel(SDPBackend.MATH):  # faster than the fused kernel on 16 tokens
            logits: Tensor = self.head(self.layers(tokens).mean(1))
        return logits


def build_cifar_resnet(depth: int, in_channels: int, num_classes: int) -> nn.Module:
    """Build a CIFAR ResNet of He et al. (2016), whose shortcuts have no parameters."""
    return _build_resnet([16, 32, 64], (depth - 2) // 6, _PaddedShortcut, in_channels, num_classes)


def build_resnet18(in_channels: int, num_classes: int) -> nn.Module:
    """Build ResNet-18 for small images: its stem is a 3×3 convolution without pooling."""
    projection = partial(_build_conv_norm, size=1, stride=2)
    return _build_resnet([64, 128, 256, 512], 2, projection, in_channels, num_classes)


def _build_resnet(
    widths: list[int],
    blocks_per_stage: int,
    downsample: Callable[[int, int], nn.Module],
    in_channels: int,
    num_classes: int,
) -> nn.Module:
    width = widths[0]
    layers: list[nn.Module] = [ConvNormActivation(*_build_conv_norm(in_channels, width))]
    for stage_width in widths:
        for _ in range(blocks_per_stage):
            shortcut = nn.Identity() if width == stage_width else downsample(width, stage_width)
            layers.append(_BasicBlock(width, stage_width, shortcut))
            width = stage_width
    head = nn.Linear(width, num_classes)
    nn.init.kaiming_normal_(head.weight)
    return nn.Sequential(*layers, GlobalAveragePool(), head)


def _build_conv_norm(
    in_channels: int, out_channels: int, size: int = 3, stride: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


# The next two modules operate on an NHWC view. Their NCHW equivalents return contiguous gradients,
# which slow down the backward pass of all preceding channels-last layers.


class GlobalAveragePool(nn.Module):
    """Averages each channel over the image."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).mean((1, 2))


class _PaddedShortcut(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.padding = (out_channels - in_channels) // 2

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x.movedim(1, -1)[:, ::2, ::2], (self.padding, self.padding)).movedim(-1, 1)


class ConvNormActivation(nn.Module):
    """Computes ``relu(norm(convolution(x)) + shortcut)``, where `shortcut` is optional."""

    use_fused_kernel = False

    def __init__(self, convolution: nn.Module, norm: Any) -> None:
        super().__init__()
        self.convolution, self.norm = convolution, norm

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = self.convolution(x)
        if self.use_fused_kernel and self.training and fused_batch_norm.supports_input(x):
            return fused_batch_norm.apply_batch_norm_relu(self.norm, x, shortcut)
        output: Tensor = self.norm(x)
        return (output if shortcut is None else output.add_(shortcut)).relu_()


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, shortcut: nn.Module) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.first = ConvNormActivation(*_build_conv_norm(in_channels, out_channels, stride=stride))
        self.second = ConvNormActivation(*_build_conv_norm(out_channels, out_channels))
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.second(self.first(x), self.shortcut(x))
        return output


# The names under which these classes appear in stored architecture digests. They must not change.
STORED_LAYER_NAMES: dict[type, str] = {
    VisionTransformer: "Transformer",
    ConvNormActivation: "Unit",
    _BasicBlock: "_Block",
    GlobalAveragePool: "_GlobalMean",
    _PaddedShortcut: "_PaddedShortcut",
}
