"""Runs a method on each micro-batch separately, for ``per_micro_batch=True``."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from flatstep.engine import scalars
from flatstep.engine.accumulation import AccumulatingClosure
from flatstep.engine.closure_validation import ClosureValidator
from flatstep.engine.pass_runner import PassRunner
from flatstep.engine.scalars import Scalar
from flatstep.engine.step_context import Closure, Passes, Request, Update
from flatstep.engine.vector import Vector


class MicroBatchRunner(PassRunner):
    """Repeats `start`, the first pass and `finish` per micro-batch, and sums the weighted results.

    Vectors such as the direction are weighted sums. Scalars such as the divisor are weighted means.

    Attributes:
        weight: The factor by which the current micro-batch's closure multiplies its mean loss. The
            caller sets it before `start`. The method sees losses and gradients without it.
    """

    def __init__(self, create_generator: Callable[[], Passes], *args: Any, **kwargs: Any) -> None:
        super().__init__(create_generator, *args, **kwargs)
        self.weight: Scalar = 1.0
        self._has_started = False
        self._total_weight: Scalar = 0.0
        self._statistic_totals: dict[int, Any] = {}
        self._update_totals: dict[str, Any] = {}
        self._remembered_totals: dict[str, Any] = {}

    def run_closure(
        self, closure: Closure, aim: Closure | None, validator: ClosureValidator | None
    ) -> Tensor:
        if not isinstance(closure, AccumulatingClosure) or aim is not None:
            raise ValueError(
                "per_micro_batch=True must see the micro-batches, and does not support aim=. Write"
                "\n    opt.step(flatstep.accumulate(loss_fn, batches))"
            )
        terms = []
        for part, weight in closure.split():
            self.weight = weight
            terms.append(super().run_closure(part, None, validator))
        return sum(terms[1:], terms[0])  # type: ignore[no-any-return]

    def start(self, aim: Closure | None = None, validator: ClosureValidator | None = None) -> None:
        if self._has_started:
            self._update_module_graph()
            self._reset_method("micro-batch")
        self._has_started = True
        super().start(aim, validator)

    def finish(self, output: object, closure: Closure) -> None:
        super().finish(output, closure)
        if self._final_state:  # the next micro-batch continues from this one's first pass
            self._final_state.restore()
        self._total_weight = self._total_weight + self.weight
        pass_values = self.statistics.get_pass_values()
        self._add_to_totals(self._statistic_totals, dict(enumerate(pass_values)))
        if self.step.checks.failure is None:
            direction = self.update.direction or self._gradient
            self._add_to_totals(self._remembered_totals, self.step.remembered)
            self._add_to_totals(self._update_totals, vars(self.update) | {"direction": direction})

    def write_gradients(self) -> None:
        factor = scalars.divide_by_norm(1.0, self._total_weight)
        loss, norm, *perturbed = (total * factor for total in self._statistic_totals.values())
        self.statistics.passes = [(loss, norm, None), tuple(perturbed)]
        if self.step.checks.failure is None:
            for name, total in self._remembered_totals.items():
                self.step.remember(name, total * factor, copy=False)
            if "divisor" in self._update_totals:
                self._update_totals["divisor"] *= factor
            self.update = Update(**self._update_totals)
        super().write_gradients()

    def _get_loss_weight(self, request: Request) -> Scalar:
        if request.closure is not None:
            return 1.0
        if not self.statistics.passes:  # the ranks must divide their gradient by the same number
            device = self.step.device
            columns = self.parameters.parallel.gather_scalars([self.weight], device)
            self.weight = scalars.to_scalar(columns[0].mean() if columns else self.weight, device)
        return self.weight

    @torch.no_grad()
    def _add_to_totals[K](
        self, totals: dict[K, Any], values: Mapping[K, Scalar | Vector | None]
    ) -> None:
        for key, value in values.items():
            total = totals.get(key)
            if isinstance(value, Vector):
                term = value * self.weight
                totals[key] = term.copy(is_gradient=True) if total is None else total.add_(term)
            elif value is not None:
                number = scalars.to_scalar(value, self.step.device) * self.weight
                totals[key] = number if total is None else total + number
