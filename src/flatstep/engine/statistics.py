"""The statistics of a step, which ``opt.last`` exposes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from flatstep.engine import tensor_ops
from flatstep.engine.parameter_set import ParameterSet
from flatstep.engine.scalars import Scalar, divide_scalars, is_host_constant, stack_scalars
from flatstep.engine.step_context import Step
from flatstep.engine.vector import Vector, map_parts

MEASUREMENT_NAMES = ("distortion", "curvature", "loss_rise")


@dataclass(frozen=True)
class StepRecord:
    """The statistics of one step, as 0-d tensors on the parameters' device.

    The values are unscaled, unclipped and reduced over the ranks. In a step with one pass, the
    perturbed and the unperturbed values are both those of that pass.
    """

    loss: Tensor
    """The loss of the first pass on the step's batch."""
    grad_norm: Tensor
    """The gradient norm of that pass."""
    perturbed_loss: Tensor
    """The loss at the perturbed point."""
    perturbed_grad_norm: Tensor
    """The gradient norm at the perturbed point."""
    radius: Tensor
    """The norm of the perturbation."""
    step_size: Tensor
    """The first group's learning rate divided by `Update.divisor`, or 0 if skipped."""
    passes: int
    """The number of closure calls."""
    skipped: Tensor
    """Whether the step was skipped because a value was not finite."""
    distortion: Tensor | None = None
    """``‖g(y) − g(x)‖/‖g(x)‖``, or None unless ``measure_every`` selected the step."""
    curvature: Tensor | None = None
    """``‖g(y) − g(x)‖/‖y − x‖``, or None unless ``measure_every`` selected the step."""
    loss_rise: Tensor | None = None
    """``f(y) − f(x)``, or None unless ``measure_every`` selected the step."""

    @property
    def measurements(self) -> dict[str, Tensor]:
        """`distortion`, `curvature` and `loss_rise` by name; empty on an unmeasured step."""
        return {name: v for name in MEASUREMENT_NAMES if (v := getattr(self, name)) is not None}


@dataclass
class StepStatistics:
    """The scalars from which a `StepRecord` is built when ``opt.last`` is first read.

    Attributes:
        values: The record's first five fields, the learning rate, the divisor, whether the step is
            valid, and any measurements.
    """

    values: Sequence[Scalar] | Tensor
    pass_count: int
    device: torch.device

    def _stack_values(self) -> Tensor:
        values = self.values
        return values.clone() if isinstance(values, Tensor) else stack_scalars(values, self.device)

    def clone(self) -> "StepStatistics":
        return StepStatistics(self._stack_values(), self.pass_count, self.device)

    @cached_property
    def record(self) -> StepRecord:
        values = self._stack_values().unbind()
        (learning_rate, divisor, is_valid), measurements = values[5:8], values[8:]
        is_skipped = is_valid == 0
        step_size = (learning_rate / divisor).masked_fill(is_skipped, 0)
        return StepRecord(*values[:5], step_size, self.pass_count, is_skipped, *measurements)  # type: ignore[arg-type, call-arg]


def average_measurements(records: Iterable[StepRecord]) -> dict[str, float]:
    """Return the means of the measurements of the steps that were measured and not skipped."""
    rows = [torch.stack([r.skipped, *m.values()]) for r in records if (m := r.measurements)]
    table = torch.stack(rows).cpu() if rows else torch.ones(0, 4)
    valid_rows = table[(table[:, 0] == 0) & table.isfinite().all(1), 1:]
    return (
        dict(zip(MEASUREMENT_NAMES, valid_rows.mean(0).tolist(), strict=True))
        if len(valid_rows)
        else {}
    )


class StatisticsCollector:
    """Collects the results of the passes on a step's batch.

    Attributes:
        passes: The loss, the gradient norm and the radius of each pass. The radius of a pass at the
            unperturbed parameters is None.
        estimator: The curvature estimator, if the step is measured.
    """

    def __init__(self, step: Step, *, is_measured: bool) -> None:
        self.passes: list[tuple[Scalar, Scalar, Scalar | None]] = []
        self.estimator = CurvatureEstimator(step.parameters) if is_measured else None
        self._step = step

    def get_pass_values(self) -> list[Scalar]:
        """Return the values of the first five fields of `StepRecord`."""
        loss, grad_norm, _ = self.passes[0]
        perturbed_loss, perturbed_norm, radius = next(
            (row for row in self.passes if row[2] is not None), self.passes[-1]
        )
        return [loss, grad_norm, perturbed_loss, perturbed_norm, 0.0 if radius is None else radius]

    def summarize_step(self, divisor: Scalar | None, pass_count: int) -> StepStatistics:
        values = [*self.get_pass_values(), self._step.learning_rate]
        values += [1.0 if divisor is None else divisor, self._step.checks.is_valid]
        values += self.estimator.measurements if self.estimator else []
        return StepStatistics(values, pass_count, self._step.device)


class CurvatureEstimator:
    """Compares the pass at the unperturbed parameters with the next perturbed pass.

    It compares gradients, because in bfloat16 a difference of losses is mostly rounding error.

    Attributes:
        measurements: The values of `MEASUREMENT_NAMES`, once both passes are recorded.
    """

    def __init__(self, parameters: ParameterSet) -> None:
        self.measurements: list[Scalar] = []
        self._parameters = parameters
        self._reference: tuple[Scalar, Vector, Scalar] | None = None

    @torch.no_grad()
    def record_pass(self, loss: Scalar, gradient: Vector, radius: Scalar | None) -> None:
        if radius is None and not self.measurements:
            # A copy, because a method may overwrite its gradient.
            parts = map_parts(lambda parts: tensor_ops.scale_tensors(parts, 1.0), gradient.parts)
            copy = Vector(self._parameters, parts, gradient.factor)
            self._reference = loss, copy, gradient.length()
        elif radius is not None and self._reference and not is_host_constant(radius, 0):
            (reference_loss, copy, norm), self._reference = self._reference, None
            change = copy.add_(-gradient).length()
            self.measurements = [divide_scalars(change, norm), divide_scalars(change, radius)]
            self.measurements.append(loss - reference_loss)
