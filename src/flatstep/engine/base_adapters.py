"""The base optimizer's update, scaled by a method's divisor and skipped if the step failed."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, optim

from flatstep._compat import AMP_PROTOCOL_FLAG
from flatstep.engine import scalars, tensor_ops
from flatstep.engine.combined_optimizer import get_bases, get_parameters
from flatstep.engine.parameter_set import ParameterSet
from flatstep.engine.scalars import Scalar

ScalingTarget = Literal["gradient", "lr"]
_FUSED_CLASSES = (optim.SGD, optim.Adam, optim.AdamW)


def _unwrap_optimizer(base: Any) -> Any:
    """Return the optimizer inside wrappers such as ZeroRedundancyOptimizer and Lookahead."""
    inner = [value for value in vars(base).values() if isinstance(value, optim.Optimizer)]
    return _unwrap_optimizer(inner[0]) if len(inner) == 1 else base


def _has_step_of(base: optim.Optimizer, *classes: type[optim.Optimizer]) -> bool:
    """A subclass counts only if it inherits ``step``, because an override may do anything."""
    step = inspect.unwrap(type(_unwrap_optimizer(base)).step)
    return any(step is inspect.unwrap(cls.step) for cls in classes)


def is_sgd(base: optim.Optimizer) -> bool:
    return _has_step_of(base, optim.SGD)


def is_linear(base: optim.Optimizer) -> bool:
    """Whether the base optimizer's step is known to be proportional to the gradient."""
    return _has_step_of(base, optim.SGD, optim.ASGD)


def has_momentum(base: optim.Optimizer) -> bool:
    """Whether the base optimizer keeps a momentum in its ``state`` on every rank."""
    has_sgd_momentum = is_sgd(base) and any(group.get("momentum") for group in base.param_groups)
    return _unwrap_optimizer(base) is base and (has_sgd_momentum or _has_step_of(base, optim.Adam))


def choose_target(base: optim.Optimizer, apply_to: ScalingTarget | None) -> ScalingTarget:
    """Return `apply_to`, or by default what a divisor must divide for this base optimizer."""
    if apply_to not in ("gradient", "lr", None):
        raise ValueError(f'apply_to must be "gradient" or "lr", not {apply_to!r}.')
    target = apply_to or ("gradient" if is_linear(base) else "lr")
    lacks_rate = target == "lr" and any(group.get("lr") is None for group in base.param_groups)
    if lacks_rate or _has_step_of(base, optim.Rprop):
        raise ValueError(
            f"{type(base).__name__} does not use the learning rate in every step, so this method "
            "cannot scale its steps. Use another base optimizer, or flatstep.SAM(base, model)."
        )
    return target


def choose_common_target(
    base: optim.Optimizer, apply_to: ScalingTarget | None
) -> ScalingTarget | None:
    """Like `choose_target`, but return None if several base optimizers need different targets."""
    targets = {choose_target(optimizer, apply_to) for optimizer in get_bases(base)}
    return targets.pop() if len(targets) == 1 else None


def supports_device_skip(base: optim.Optimizer) -> bool:
    """Whether the base optimizer's kernel reads ``found_inf`` and ``grad_scale`` on the device."""
    # With dampening, SGD treats its first step specially, and the host cannot know which that is.
    return all(map(_reads_amp_attributes, get_bases(base))) and all(
        group.get("fused") and not group.get("dampening") for group in base.param_groups
    )


def _reads_amp_attributes(base: optim.Optimizer) -> bool:
    # torch's own optimizers lose the flag when they are copied or pickled.
    return getattr(base, AMP_PROTOCOL_FLAG, False) or type(base) in _FUSED_CLASSES


def apply_generic_step(
    base: optim.Optimizer, parameters: ParameterSet, target: ScalingTarget, divisor: float
) -> None:
    """Step any base optimizer, with a `divisor` that the host knows."""
    if divisor == 1:
        base.step()
        return
    groups = base.param_groups
    with ExitStack() as stack:
        if target == "lr" or all(_is_plain_sgd(base, group, divisor) for group in groups):
            for group in groups:
                _override_entries(stack, group, lr=group["lr"] / divisor)
        else:
            _scale_gradients(base, parameters, 1 / divisor)
        base.step()


def _is_plain_sgd(base: optim.Optimizer, group: dict[str, Any], divisor: float) -> bool:
    """Whether dividing the learning rate is equivalent, which saves a pass over the gradients."""
    if group.get("momentum") or group.get("weight_decay") or type(base) is not optim.SGD:
        return False
    # SGD rounds its learning rate to the parameters' dtype, and every dtype holds this range.
    return not isinstance(group["lr"], Tensor) and bool(1e-4 <= group["lr"] / divisor <= 6e4)


def apply_fused_step(
    base: optim.Optimizer,
    parameters: ParameterSet,
    target: ScalingTarget,
    divisor: Scalar,
    *,
    learning_rates: Sequence[Scalar],
    found_inf: Tensor,
    loss_scale: Tensor | None,
) -> None:
    """Step a fused base optimizer through the interface that `GradScaler` uses."""
    device, grad_scale = parameters.device, 1.0 if loss_scale is None else loss_scale
    if target == "lr":
        learning_rates = [scalars.divide_scalars(rate, divisor) for rate in learning_rates]
    elif any(param.dtype == torch.float64 for param in parameters.params):
        _scale_gradients(base, parameters, 1 / divisor)  # grad_scale has only float32's precision
    elif not scalars.is_host_constant(divisor, 1):
        _separate_gradients(parameters)  # the kernel writes the divided gradients
        grad_scale = scalars.multiply_scalars(grad_scale, divisor)
    with ExitStack() as stack:
        for group, rate in zip(base.param_groups, learning_rates, strict=True):
            is_device_tensor = isinstance(rate, Tensor) and not rate.is_cpu
            _override_entries(stack, group, lr=rate.float() if is_device_tensor else rate)  # type: ignore[union-attr]
            if "capturable" in group and device.type == "cuda":  # fused Adam only checks the flag
                _override_entries(stack, group, capturable=torch.cuda.is_current_stream_capturing())
            for param in group["params"] if group.get("momentum") else ():
                # If SGD's first step were skipped, its buffers would remain uninitialized.
                if param.grad is not None and base.state[param].get("momentum_buffer") is None:
                    base.state[param]["momentum_buffer"] = torch.zeros_like(param)
        is_scaled = not scalars.is_host_constant(grad_scale, 1)
        vars(base).update(
            found_inf=found_inf,
            grad_scale=scalars.to_tensor(grad_scale, device, torch.float32) if is_scaled else None,
        )
        stack.callback(delattr, base, "found_inf")
        stack.callback(delattr, base, "grad_scale")
        base.step()


def match_state_strides(base: optim.Optimizer, params: list[Tensor]) -> None:
    """Give the state its parameter's strides: a fused kernel walks both in memory order."""
    for param in params:
        state = base.state.get(param) or {}
        for name, value in state.items():
            if (
                isinstance(value, Tensor)
                and value.shape == param.shape
                and value.stride() != param.stride()
            ):
                state[name] = torch.empty_like(param, dtype=value.dtype).copy_(value)


def _override_entries(stack: ExitStack, group: dict[str, Any], **entries: object) -> None:
    stack.callback(group.update, {name: group[name] for name in entries})
    group.update(entries)


def _separate_gradients(parameters: ParameterSet) -> None:
    """Copy the gradients if autograd gave two parameters one tensor."""
    gradients = [gradient for gradient in parameters.get_gradients() if gradient is not None]
    if tensor_ops.have_shared_memory(gradients):
        for param in parameters.params:
            param.grad = None if param.grad is None else param.grad.clone()


@torch.no_grad()
def _scale_gradients(base: optim.Optimizer, parameters: ParameterSet, factor: Scalar) -> None:
    if not scalars.is_host_constant(factor, 1):
        _separate_gradients(parameters)
        ids = set(map(id, get_parameters(base)))
        pairs = zip(parameters.params, parameters.get_gradients(), strict=True)
        gradients = [g for param, g in pairs if g is not None and id(param) in ids]
        tensor_ops.scale_tensors(gradients, factor, in_place=True)
