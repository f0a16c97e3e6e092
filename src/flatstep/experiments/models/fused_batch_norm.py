"""Fused batch norm, residual addition and ReLU for CPUs: one compiled kernel per direction.

`torch.compile` on a whole CIFAR ResNet halves its speed, because 16 channels do not fill a SIMD
register. These kernels view each channels-last tensor as blocks of 64 rows of 64 lanes, where lane
``i`` holds channel ``i % channels``.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from flatstep._compat import mark_dynamic

_LANE_COUNT = 64
_ROWS_PER_BLOCK = 64  # a fixed-length reduction compiles to a simple loop
_logger = logging.getLogger(__name__)


def supports_input(x: Tensor) -> bool:
    """Return whether the kernel supports `x`. It excludes fp32, which needs double backward."""
    if not (x.is_cpu and x.dtype == torch.bfloat16) or _LANE_COUNT % x.shape[1]:
        return False
    block_count, remainder = divmod(x.numel(), _ROWS_PER_BLOCK * _LANE_COUNT)
    return block_count > 1 and not remainder


def apply_batch_norm_relu(norm: nn.BatchNorm2d, x: Tensor, shortcut: Tensor | None) -> Tensor:
    """Return ``relu(norm(x) + shortcut)`` in training mode, and update the running statistics."""
    result: Tensor = _FusedBatchNormReLU.apply(x, shortcut, norm.weight, norm.bias, norm)
    return result


@cache
def can_compile() -> bool:
    """Compile the forward kernel, and return whether that succeeded."""
    _logger.info("Compiling batch norm, which takes a few seconds.")
    x = torch.ones(3, _LANE_COUNT, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    try:
        apply_batch_norm_relu(nn.BatchNorm2d(_LANE_COUNT), x, None)
    except RuntimeError as error:  # usually, no working C++ compiler
        cause = str(error).partition("\n")[0]
        _logger.warning("Compilation failed, so the run uses slower, unfused layers: %s", cause)
        return False
    return True


class _FusedBatchNormReLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, norm: Any
    ) -> Tensor:
        channels, blocks = x.shape[1], _to_blocks(x)
        out, mean, variance, *saved = _compile_kernel(_compute_forward)(
            blocks,
            None if shortcut is None else _to_blocks(shortcut),
            *(torch.cat([values] * (_LANE_COUNT // channels)) for values in (weight, bias)),
            _get_averaging_matrix(channels),
            norm.eps,
        )
        norm.running_mean.lerp_(mean[:channels], norm.momentum)
        norm.running_var.lerp_(variance[:channels], norm.momentum)
        norm.num_batches_tracked.add_(1)
        ctx.save_for_backward(
            None if shortcut is None else _mark_dynamic(out), blocks, mean, *saved
        )
        return _to_nchw(out, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        channels = grad_output.shape[1]
        *input_grads, grad_weight, grad_bias = _compile_kernel(_compute_backward)(
            _to_blocks(grad_output), *ctx.saved_tensors, _get_averaging_matrix(channels)
        )
        input_grads = [
            grad if grad is None else _to_nchw(grad, grad_output) for grad in input_grads
        ]
        return *input_grads, grad_weight[:channels], grad_bias[:channels], None


def _compute_forward(
    x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, averaging: Tensor, eps: float
) -> tuple[Tensor, ...]:
    x_fp32 = x.float()
    mean = _reduce_mean(x_fp32, averaging)
    variance = (_reduce_mean(x_fp32 * x_fp32, averaging) - mean * mean).clamp_min(0)
    inv_std = (variance + eps).rsqrt()
    scale = weight * inv_std
    shift = bias - mean * scale
    out = x_fp32 * scale + shift
    if shortcut is not None:
        out = out + shortcut
    unbiased_variance = variance / (1 - 1 / _count_per_channel(x, averaging))
    return out.relu().to(x.dtype), mean, unbiased_variance, inv_std, scale, shift


def _compute_backward(
    grad_output: Tensor,
    out: Tensor | None,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    scale: Tensor,
    shift: Tensor,
    averaging: Tensor,
) -> tuple[Any, ...]:
    x_fp32 = x.float()
    # Without a shortcut, recomputing the output is faster than loading it.
    grad = torch.where((x_fp32 * scale + shift if out is None else out) > 0, grad_output.float(), 0)
    grad_bias = _reduce_mean(grad, averaging)
    grad_weight = (_reduce_mean(grad * x_fp32, averaging) - mean * grad_bias) * inv_std
    slope = scale * inv_std * grad_weight
    grad_x = grad * scale - x_fp32 * slope + (slope * mean - scale * grad_bias)
    count = _count_per_channel(x, averaging)  # converts the mean gradients to sums
    grad_shortcut = None if out is None else grad.to(x.dtype)
    return grad_x.to(x.dtype), grad_shortcut, grad_weight * count, grad_bias * count


def _count_per_channel(blocks: Tensor, averaging: Tensor) -> Tensor:
    """Return the number of elements per channel."""
    return blocks.shape[0] * _ROWS_PER_BLOCK / averaging[0, 0]


def _reduce_mean(blocks: Tensor, averaging: Tensor) -> Tensor:
    """Return each lane's channel mean. Reducing per block first parallelizes across threads."""
    return (blocks.mean(1).mean(0)[:, None] * averaging).sum(0)


@cache
def _get_averaging_matrix(channels: int) -> Tensor:
    """Return the matrix that averages the lanes of each channel. Modulo indexing is slower."""
    lane_channels = torch.arange(_LANE_COUNT) % channels
    return (lane_channels[:, None] == lane_channels).float() * (channels / _LANE_COUNT)


@cache
def _compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def _to_blocks(x: Tensor) -> Tensor:
    return _mark_dynamic(
        x.detach().permute(0, 2, 3, 1).contiguous().view(-1, _ROWS_PER_BLOCK, _LANE_COUNT)
    )


def _mark_dynamic(blocks: Tensor) -> Tensor:
    """Make the block count dynamic, so that all layers and resumed runs use the same kernel."""
    mark_dynamic(blocks, 0)
    return blocks


def _to_nchw(blocks: Tensor, reference: Tensor) -> Tensor:
    count, channels, height, width = reference.shape
    return blocks.view(count, height, width, channels).permute(0, 3, 1, 2)
