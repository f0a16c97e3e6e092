"""The state machine of a step: begin, finish the passes, and apply the update or abort."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from flatstep import _compat
from flatstep.engine import base_adapters, scalars
from flatstep.engine.closure_validation import ClosureValidator
from flatstep.engine.combined_optimizer import get_bases
from flatstep.engine.distributed import ParallelContext
from flatstep.engine.failure_tracking import SkipTracker, StepChecks
from flatstep.engine.micro_batch_runner import MicroBatchRunner
from flatstep.engine.optimizer_state import MethodState
from flatstep.engine.parameter_set import ParameterSet
from flatstep.engine.pass_runner import PassRunner, Workspace
from flatstep.engine.scalars import Condition, Scalar
from flatstep.engine.statistics import StepRecord, StepStatistics
from flatstep.engine.step_context import Closure, HostInputs, Step, get_learning_rate
from flatstep.engine.validation import validate_parallelism
from flatstep.engine.vector import Vector

if TYPE_CHECKING:
    from flatstep.engine.optimizer import Method

_EAGER_INPUTS = HostInputs()


class Phase(Enum):
    """The state of an engine: between steps, inside the passes, or before the update."""

    IDLE = auto()
    RUNNING = auto()
    GRADIENTS_READY = auto()


@dataclass
class PendingUpdate:
    """A step whose passes have run, and whose update has not been applied.

    Attributes:
        divisor: The method's divisor, or None if it has returned none.
        is_deferred: Whether the device decides on the skip, so that `checks` has not been read.
        lowers_scale: Whether `scaler` must treat the step as an overflow.
    """

    step: Step
    checks: StepChecks
    statistics: StepStatistics
    scaler: GradScaler | None
    loss_scale: Scalar
    divisor: Scalar | None
    decoupled: Vector | None
    is_deferred: bool = True
    lowers_scale: Condition = False

    def read(self) -> None:
        """Bring the outcome and the scalars to the host, with at most one read."""
        self.loss_scale, divisor = self.checks.read(
            self.loss_scale, 1.0 if self.divisor is None else self.divisor
        )
        self.divisor = None if self.divisor is None else divisor
        self.is_deferred = False


class StepEngine:
    """Takes one optimizer's steps. `Method`, the framework adapters and `CapturedStep` call it.

    Attributes:
        is_framework_step: Whether the closure that ``step`` receives is a framework's own.
    """

    def __init__(self, state: MethodState, max_skips: int) -> None:
        self.state, self.skip_tracker = state, SkipTracker(max_skips)
        self.pending: PendingUpdate | None = None
        self.is_framework_step = False
        self._statistics: StepStatistics | None = None
        self._reset_caches()

    def _reset_caches(self) -> None:
        self.workspace = Workspace()
        self.runner: PassRunner | None = None
        self._parameters: ParameterSet | None = None
        self._parallel = ParallelContext()
        self._validators: dict[object, ClosureValidator] = defaultdict(ClosureValidator)
        self._last_sequence_number = _compat.get_next_sequence_number()

    def __getstate__(self) -> dict[str, object]:
        caches = ("workspace", "runner", "_parameters", "_parallel", "_validators")
        return {k: v for k, v in vars(self).items() if k not in caches} | {"pending": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reset_caches()

    @property
    def phase(self) -> Phase:
        return (
            Phase.RUNNING if self.runner else Phase.GRADIENTS_READY if self.pending else Phase.IDLE
        )

    @property
    def last(self) -> StepRecord | None:
        return self._statistics.record if self._statistics else None

    def update_parameter_set(
        self,
        method: "Method",
        extra_modules: Sequence[nn.Module] = (),
        is_observer: Callable[[nn.Module], bool] | None = None,
    ) -> ParameterSet:
        """Return the method's parameters. The object is the previous one if nothing has changed."""
        self._parallel.reshard()
        roots, groups = [*method.modules, *extra_modules], method.param_groups
        modules = self.workspace.module_state.update_graph(roots, is_observer).modules
        parameters = self._parameters
        if parameters is None or not parameters.is_current(groups, modules, method.perturb):
            parameters = ParameterSet(groups, modules, method.perturb, self._parallel)
            self._parallel.update(modules, parameters.params, method.process_group)
            self._parameters = parameters
            if self._parallel.has_mesh:  # FSDP2 replaces the modules' parameters as it reshards
                self._parallel.reshard()
                self.workspace.module_state.update_graph(roots, is_observer)
        return parameters

    def begin_step(
        self,
        method: "Method",
        scaler: GradScaler | None = None,
        inputs: HostInputs = _EAGER_INPUTS,
        extra_modules: Sequence[nn.Module] = (),
        is_observer: Callable[[nn.Module], bool] | None = None,
    ) -> PassRunner:
        """Create the step's `PassRunner`. The caller runs the first pass in it."""
        if self.phase is not Phase.IDLE and (self.runner or self._has_unused_gradient()):
            raise RuntimeError(
                "backward() was called twice without step() or zero_grad(). One closure is one "
                "whole step. To accumulate over micro-batches, write\n"
                "    opt.backward(flatstep.accumulate(loss_fn, batches))"
            )
        self.pending = None
        parameters = self.update_parameter_set(method, extra_modules, is_observer)
        if self._parallel.is_initialized:
            validate_parallelism(parameters, method.per_rank)
        step = Step(parameters, self.state, inputs, method.get_rho, method.per_rank)
        is_perturbed, is_measured = method.get_step_kind(self.state.step_index)
        runner_class = MicroBatchRunner if method.per_micro_batch and is_perturbed else PassRunner
        self.runner = runner_class(
            partial(method.passes if is_perturbed else method.unperturbed, step),
            step,
            self.workspace,
            scaler if scaler is not None and scaler.is_enabled() else None,
            is_perturbed=is_perturbed,
            is_measured=is_measured,
            has_local_updates=is_perturbed and method.per_rank and not method.aims,
            stale_range=range(self._last_sequence_number, _compat.get_next_sequence_number()),
        )
        return self.runner

    def _has_unused_gradient(self) -> bool:
        assert self.pending is not None
        self.resolve()
        parameters = self.pending.step.parameters
        # The program may have cleared the gradients through model.zero_grad().
        return not self.pending.checks.failure and bool(
            parameters.compute_norm(parameters.get_gradients()) != 0
        )

    def run_passes(
        self,
        method: "Method",
        closure: Closure,
        scaler: GradScaler | None = None,
        aim: Closure | None = None,
        inputs: HostInputs = _EAGER_INPUTS,
    ) -> Any:
        """Run all passes of a step, and return the detached output of the first."""
        runner = self.begin_step(method, scaler, inputs)
        try:
            validator = self._validators[
                getattr(closure, "__code__", type(closure)), runner.is_perturbed
            ]
            output = runner.run_closure(
                closure, aim, validator if validator.remaining_steps else None
            )
            self.complete_passes()
        finally:
            self.abort_step()
        if validator.remaining_steps and not runner.step.checks.failure:
            validator.remaining_steps -= 1
        return output

    def complete_passes(self) -> None:
        """After the runner has finished, leave the direction in ``.grad`` and commit or skip."""
        runner = self.runner
        assert runner is not None
        runner.write_gradients()
        step, update, checks = runner.step, runner.update, runner.step.checks
        divisor = None if update.divisor is None else scalars.to_scalar(update.divisor, step.device)
        statistics = runner.statistics.summarize_step(divisor, runner.pass_count)
        pending = PendingUpdate(
            step, checks, statistics, runner.scaler, runner.loss_scale, divisor, update.decoupled
        )
        # Lightning does not call step() after an overflow, so the host must know of it.
        can_defer = base_adapters.supports_device_skip(self.state.base) and not (
            runner.scaler and self.is_framework_step
        )
        is_known = not isinstance(checks.is_valid, Tensor)
        if step.inputs.is_captured and (runner.external.found or step.parameters.has_cudnn_dropout):
            step.inputs.block_capture(
                "the model has RNN dropout, or another optimizer's parameters"
            )
        if (
            is_known
            or not (can_defer or step.inputs.is_captured)
            or runner.requires_host_rollback()
        ):
            step.inputs.block_capture("the forward pass changes attributes or replaces buffers")
            pending.read()
        runner.commit_module_state()
        if runner.scaler:
            pending.lowers_scale = self.skip_tracker.should_lower_scale(
                checks.is_overflow, pending.loss_scale
            )
        self._parallel.needs_discovery = False
        self._last_sequence_number = _compat.get_next_sequence_number()
        self.runner = None
        self.submit(pending)

    def submit(self, pending: PendingUpdate) -> None:
        """Make `pending` the current step. If the host knows its outcome, count it."""
        self.pending, self._statistics = pending, pending.statistics
        if pending.is_deferred:
            return
        if pending.checks.failure:
            self.state.increment_step()
            _replace_gradients(pending)
        self.skip_tracker.record_step(pending.checks.failure, float(pending.loss_scale))

    def resolve(self) -> None:
        """If the pending step is deferred, wait for its outcome."""
        if (pending := self.pending) and pending.is_deferred:
            pending.read()
            pending.lowers_scale = bool(pending.lowers_scale)
            self.submit(pending)

    def abort_step(self) -> None:
        """Undo a step whose passes have not finished. Otherwise do nothing."""
        runner, self.runner = self.runner, None
        if runner is not None:
            self._last_sequence_number = _compat.get_next_sequence_number()
            runner.abort()

    def discard_update(self) -> None:
        self.resolve()
        self.pending = None

    def apply_update(
        self,
        target: base_adapters.ScalingTarget | None,
        found_inf: Tensor | None = None,
        loss_scale: Tensor | None = None,
    ) -> None:
        """Step the base optimizer. The other arguments are those that a `GradScaler` passes."""
        pending, self.pending = self.pending, None
        assert pending is not None
        if not pending.checks.failure:
            self.update_parameters(pending, target, found_inf, loss_scale)
            self.count_step(pending)

    def update_parameters(
        self,
        pending: PendingUpdate,
        target: base_adapters.ScalingTarget | None,
        found_inf: Tensor | None = None,
        loss_scale: Tensor | None = None,
    ) -> None:
        """The part of `apply_update` that runs on the device."""
        step, is_valid = pending.step, pending.checks.is_valid
        divisor = 1.0 if pending.divisor is None else pending.divisor
        rates = (
            step.learning_rates
            if step.inputs.is_captured
            else list(map(get_learning_rate, self.state.base.param_groups))
        )
        if pending.is_deferred and found_inf is not None:
            is_valid = is_valid & (found_inf == 0)
        remaining_rates = iter(rates)
        for base in get_bases(self.state.base):
            base_target = target or (
                "lr" if pending.divisor is None else base_adapters.choose_target(base, None)
            )
            if not pending.is_deferred:
                base_adapters.apply_generic_step(base, step.parameters, base_target, float(divisor))
                continue
            assert isinstance(is_valid, Tensor)
            base_adapters.apply_fused_step(
                base,
                step.parameters,
                base_target,
                divisor,
                learning_rates=[next(remaining_rates) for _ in base.param_groups],
                found_inf=(~is_valid).float(),
                loss_scale=loss_scale,
            )
        if pending.decoupled is not None:
            with torch.no_grad():
                shift = -pending.decoupled.scale_by_group(rates)
                shift.add_to(step.parameters.get_local_shards(step.parameters.params), is_valid)
        self.commit_state(step, is_valid)

    def commit_state(self, step: Step, condition: Condition) -> None:
        for name, value in step.remembered.items():
            if isinstance(value, Vector):
                self.state.set_vector(name, step.parameters.params, value.parts, condition)
            else:
                self.state.set_number(name, value, step.device, condition)

    def count_step(self, pending: PendingUpdate) -> None:
        """The part of `apply_update` that runs on the host."""
        self._statistics = pending.statistics
        self.state.increment_step()
        self.state.list_vectors_in_state()
        if pending.is_deferred:
            self.skip_tracker.record_deferred_step(pending.checks, pending.loss_scale)

    def before_base_step(self) -> None:
        """Complete the pending step if the program steps the base optimizer directly."""
        self.resolve()
        if (pending := self.pending) is None:
            return
        has_gradients = pending.scaler is not None and not pending.lowers_scale
        is_partial = pending.divisor is not None or pending.decoupled is not None
        if has_gradients if pending.checks.failure else is_partial:
            raise RuntimeError(
                "The base optimizer was stepped directly, which omits part of this method's "
                "update. Write\n    opt.step()    # or scaler.step(opt)"
            )
        if not pending.checks.failure:
            self.pending = None
            self.commit_state(pending.step, True)
            self.count_step(pending)


@torch.no_grad()
def _replace_gradients(pending: PendingUpdate) -> None:
    """Clear a skipped step's gradients. A scaler needs some, and lowers its scale on inf."""
    parameters, value = pending.step.parameters, math.inf if pending.lowers_scale else 0.0
    parameters.clear_gradients()
    for param in parameters.params if pending.scaler else ():
        if param.layout is torch.strided:
            param.grad = torch.full_like(param, value, dtype=getattr(param, "grad_dtype", None))
