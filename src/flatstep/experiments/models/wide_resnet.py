"""Wide residual networks for small images (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn

from flatstep.experiments.models.networks import GlobalAveragePool


def build_wide_resnet(
    depth: int, width_factor: int, in_channels: int, num_classes: int
) -> nn.Module:
    """Build WRN-`depth`-`width_factor`, without dropout."""
    width = 16
    layers: list[nn.Module] = [_build_convolution(in_channels, width, 3)]
    for stage in range(3):
        for index in range((depth - 4) // 6):
            stride = 2 if stage and not index else 1
            layers.append(PreActivationBlock(width, width := (16 << stage) * width_factor, stride))
    head = nn.Linear(width, num_classes)
    nn.init.zeros_(head.bias)
    return nn.Sequential(*layers, *_build_activation(width), GlobalAveragePool(), head)


class PreActivationBlock(nn.Module):
    """A residual block in which batch norm and ReLU precede each convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activation = nn.Sequential(*_build_activation(in_channels))
        self.residual = nn.Sequential(
            _build_convolution(in_channels, out_channels, 3, stride),
            *_build_activation(out_channels),
            _build_convolution(out_channels, out_channels, 3),
        )
        self.projection = None
        if in_channels != out_channels:
            self.projection = _build_convolution(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        shortcut = x if self.projection is None else self.projection(activated)
        output: Tensor = self.residual(activated) + shortcut
        return output


def _build_activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _build_convolution(
    in_channels: int, out_channels: int, size: int, stride: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return convolution
