"""Checks of a model against its inputs, by a forward pass on two examples."""

from contextlib import suppress

import psutil
import torch
from torch import Tensor, nn

from flatstep.errors import InputError


class _InvalidModelError(InputError):
    """The model raised an exception, or returned no logits."""


def configure_memory_format(
    model: nn.Module, inputs: Tensor, class_count: int, batch_scale: float
) -> tuple[torch.memory_format, int]:
    """Convert `model` to channels-last if it supports that, and check that it can be trained.

    Args:
        model: The model, on the device of `inputs`.
        inputs: A few examples.
        class_count: The minimum number of logits.
        batch_scale: The memory of a training pass, relative to a float32 pass on `inputs`.

    Returns:
        The memory format for the model's inputs, and the number of its logits.

    Raises:
        InputError: If `model` does not map `inputs` to logits, or a batch exceeds the memory.
    """
    if inputs.dim() == 4:
        with suppress(_InvalidModelError):  # view() on an activation requires the contiguous format
            logits = _run_forward(model, inputs, class_count, batch_scale, torch.channels_last)
            return torch.channels_last, logits.shape[1]
    logits = _run_forward(model, inputs, class_count, batch_scale, torch.contiguous_format)
    return torch.contiguous_format, logits.shape[1]


def validate_batch_memory(nbytes: float, device: torch.device) -> None:
    """Raise InputError if `nbytes` exceeds the memory that is available on `device`."""
    available = psutil.virtual_memory().available
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        available = torch.cuda.mem_get_info(device)[0] + cached
    if nbytes > available:
        raise create_memory_error(
            f"the {available / 2**30:,.1f} GiB that are available on {device}"
        )


def create_memory_error(limit: str) -> InputError:
    """Return the error for a batch that requires more memory than `limit` describes."""
    return InputError(
        f"A batch requires more memory than {limit}. Use a smaller --batch-size or --image-size, "
        "or divide the batch with --accumulate."
    )


def _run_forward(
    model: nn.Module,
    inputs: Tensor,
    class_count: int,
    batch_scale: float,
    memory_format: torch.memory_format,
) -> Tensor:
    activations: dict[int, int] = {}

    def record_activation(tensor: Tensor) -> Tensor:
        """Check the memory after each layer, so that this pass does not exhaust it."""
        if tensor.layout is torch.strided and not tensor.is_leaf:
            storage = tensor.untyped_storage()
            if not isinstance(tensor._base, nn.Parameter):
                activations[storage.data_ptr()] = storage.nbytes()
                validate_batch_memory(batch_scale * sum(activations.values()), inputs.device)
        return tensor.detach()

    try:
        for param in model.parameters():
            if not nn.parameter.is_lazy(param) and param.dim() == 4:
                param.data = param.data.to(memory_format=memory_format)
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(record_activation, lambda t: t),
        ):
            outputs = model.eval()(inputs.contiguous(memory_format=memory_format))
    except InputError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        raise _InvalidModelError(
            f"The model does not accept inputs of shape {tuple(inputs.shape[1:])}: {error}"
        ) from error
    if not isinstance(outputs, Tensor) or outputs.dim() != 2 or outputs.shape[1] < class_count:
        actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise _InvalidModelError(
            f"The model must return a logit for each of the {class_count} classes, a tensor of "
            f"shape {(len(inputs), class_count)}, but it returned {actual}."
        )
    return outputs
