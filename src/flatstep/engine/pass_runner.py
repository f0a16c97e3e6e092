"""Runs the passes that a method requests, and isolates their side effects."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler

from flatstep import _compat
from flatstep.engine import scalars
from flatstep.engine.closure_validation import CLOSURE_EXAMPLE, ClosureValidator, extract_loss
from flatstep.engine.external_gradients import ExternalGradientGuard, get_graph_nodes
from flatstep.engine.failure_tracking import Check, current_checks
from flatstep.engine.gradient_writer import GradientWriter
from flatstep.engine.module_state import ModuleSnapshot, ModuleState
from flatstep.engine.perturbation import ParameterPerturber
from flatstep.engine.rng_state import RNGState, preserve_rng_state, seed_global_rngs
from flatstep.engine.scalars import Scalar
from flatstep.engine.statistics import StatisticsCollector
from flatstep.engine.step_context import Closure, Passes, Point, Request, Step, Update
from flatstep.engine.validation import validate_initialized, validate_parallelism
from flatstep.engine.vector import Vector

current_pass_runner: ContextVar["PassRunner | None"] = ContextVar("pass_runner", default=None)

# A method that has not ended after this many passes may be looping on NaN, so the host looks.
_PASSES_PER_FORCED_READ = 8
_NO_CONTEXT: AbstractContextManager[None] = nullcontext()


def is_replay() -> bool:
    """Return whether the code runs in a pass whose side effects flatstep discards.

    That is every pass but the first call of the step's closure. flatstep restores the state of the
    model itself. Use this function for side effects outside the model, such as logging.

    Examples:
        >>> import torch, flatstep
        >>> x, flags = torch.ones((), requires_grad=True), []
        >>> def closure():
        ...     flags.append(flatstep.is_replay())
        ...     (loss := x**2).backward()
        ...     return loss
        >>> _ = flatstep.SAM(torch.optim.SGD([x]), None).step(closure)
        >>> flags
        [False, True]
    """
    return (runner := current_pass_runner.get()) is not None and runner.is_replay


@dataclass
class Workspace:
    """Buffers and caches that are reused from step to step, and are not part of a checkpoint."""

    perturber: ParameterPerturber = field(default_factory=ParameterPerturber)
    module_state: ModuleState = field(default_factory=ModuleState)


class PassRunner:
    """The passes of one step: `run_closure`, and then `write_gradients`.

    In place of `run_closure`, a framework calls `start`, runs the first pass in its usual way
    inside `enter_first_pass`, and calls `finish`. Only that pass has side effects: on module state,
    random number generators and external gradients.

    Attributes:
        update: What the method has returned.
        aim_output: What the ``aim=`` closure has returned, if it has run.
    """

    def __init__(
        self,
        create_generator: Callable[[], Passes],
        step: Step,
        workspace: Workspace,
        scaler: GradScaler | None,
        *,
        is_perturbed: bool,
        is_measured: bool,
        has_local_updates: bool,
        stale_range: range,
    ) -> None:
        self.step, self.scaler = step, scaler
        self.parameters = parameters = step.parameters
        self.statistics = StatisticsCollector(step, is_measured=is_measured)
        self.aim_output: object = None
        self.pass_count = 0
        self.is_replay, self.is_perturbed = False, is_perturbed
        self.loss_scale: Scalar = 1.0
        if scaler:
            one = torch.ones((), dtype=torch.float32, device=parameters.device)
            self.loss_scale = scalars.to_scalar(scaler.scale(one), step.device)
        self._create_generator, self._workspace = create_generator, workspace
        self._writer = GradientWriter(step, self.loss_scale, has_local_updates)
        self._stale_range = stale_range if is_perturbed else range(0)
        self._validator: ClosureValidator | None = None
        self._has_searched_graph = False
        self._rng_devices = parameters.get_rng_devices()
        self._reset_method("initial")
        self._state_before_step = self._initial_state
        self.external = ExternalGradientGuard(parameters, self._initial_state.table.watched)

    def _reset_method(self, slot: str) -> None:
        """Create the method's generator, and save the module state that its passes start from."""
        self.update = Update()
        self.statistics.passes.clear()
        self._generator = self._create_generator()
        self._request: Request | None = None
        self._radius: Scalar | None = None
        self._gradient: Vector | None = None
        self._is_rank_local, self._first_pass_index = False, self.pass_count
        self._initial_state = self._workspace.module_state.save(slot, self.parameters.perturbed_ids)
        self._final_state: ModuleSnapshot | None = None

    def run_closure(
        self, closure: Closure, aim: Closure | None, validator: ClosureValidator | None
    ) -> Any:
        """Run all passes, and return the detached output of the first."""
        self.start(aim, validator)
        with self.enter_first_pass():
            output = closure()
        first_output = detach_output(output) if self.aim_output is None else self.aim_output
        self.finish(output, closure)
        return first_output

    def start(self, aim: Closure | None = None, validator: ClosureValidator | None = None) -> None:
        """Run the passes that precede the step's closure: on other data, or on `aim`."""
        self._validator = validator
        torch.clear_autocast_cache()
        self._advance_generator(None)
        while (request := self._request) and (closure := request.closure or (request.aims and aim)):
            if not self.pass_count:
                validate_initialized(self.parameters.modules)
            self.step.inputs.block_capture("the method runs a pass on other data")
            self._run_extra_pass(request, closure, is_auxiliary=True)
        if self._request is None:
            if self.step.checks.failure is None:
                raise RuntimeError("A method must yield step.here() or step.at(d) at least once.")
            self._request, self._radius = Request(), None  # the caller still needs a loss
        if self.pass_count:
            self._initial_state.restore()
        if self._request.displacement is not None:  # a framework applies it once per micro-batch
            self._request.displacement = self._request.displacement.kept()
        self._clear_gradients()
        self._rng_state = self.step.inputs.save_rng_state(self._rng_devices)

    @contextmanager
    def enter_first_pass(self, *, reentrant: bool = False) -> Iterator[None]:
        """Apply the first request's perturbation, if any, until the context exits.

        Args:
            reentrant: Retain the perturbation, so that the context can be entered once per
                micro-batch.
        """
        assert self._request is not None
        if self.is_perturbed and self.parameters.has_cudnn_dropout:
            RNGState(self._rng_devices).restore()  # cuDNN reseeds now, as it will in the replay
        # Most methods that begin at a perturbed point have no later pass to guard against.
        self._has_searched_graph = self.is_perturbed and self._radius is None
        with (
            self._enter_pass(self._request, is_replay=False, reentrant=reentrant),
            self._inspect_backward_if(self._has_searched_graph or bool(self._validator)),
        ):
            yield

    def finish(self, output: object, closure: Closure) -> None:
        """Given the first pass's output, run the other passes."""
        assert self._request is not None
        self._process_pass_result(self._request, output)
        while request := self._request:
            self._final_state = self._final_state or self._save_final_state()
            self._run_extra_pass(
                request, request.closure or closure, is_auxiliary=bool(request.closure)
            )
        if self._validator and self.step.has_read_loss:
            with self._defer_errors():
                self._validator.validate_proportion()

    def write_gradients(self) -> None:
        """Leave the update direction in ``.grad``, averaged over the ranks."""
        if self.step.checks.failure is None:
            assert self._gradient is not None
            self.update = self._writer.write_update(self.update, self._gradient)

    def requires_host_rollback(self) -> bool:
        """Whether the passes have changed module state that the device cannot restore."""
        self._final_state = self._final_state or self._save_final_state()
        return not self._final_state.differs_only_in_tensors(self._state_before_step)

    def commit_module_state(self) -> None:
        """Keep the side effects of the first pass if the step is valid, and otherwise none."""
        is_valid, final = self.step.checks.is_valid, self._final_state
        if is_valid is False:
            self._state_before_step.restore()
        elif final:
            if is_valid is not True:
                final.copies.select_(is_valid, self._state_before_step.copies)
            final.restore(objects=self.is_replay)

    def abort(self) -> None:
        """Restore the model to its state before the step."""
        self.parameters.parallel.reset_after_error()
        self._state_before_step.restore()
        self.parameters.clear_gradients()

    def _update_module_graph(self) -> None:
        graph = self._initial_state.table.graph
        self._workspace.module_state.update_graph(graph.roots, graph.is_observer)

    def _save_final_state(self) -> ModuleSnapshot:
        self._update_module_graph()
        excluded_ids = self.parameters.perturbed_ids
        return self._workspace.module_state.save("final", excluded_ids, copy_new=False)

    def _get_loss_weight(self, request: Request) -> Scalar:
        """Return a factor in the closure's loss that the method must not see."""
        return 1.0

    def _has_changed_objects(self) -> bool:
        """Whether the last pass may have changed Python objects. It is known for the first."""
        return self.is_replay or self._final_state is None or self.requires_host_rollback()

    def _inspect_backward_if(self, condition: bool) -> AbstractContextManager[None]:
        return _compat.call_before_backward(self._inspect_backward) if condition else _NO_CONTEXT

    def _inspect_backward(self, outputs: Sequence[Any], output_gradients: Sequence[Any]) -> object:
        self.external.find_leaves(nodes := get_graph_nodes(*outputs))
        if not self._validator:
            return None
        self._validator.record_backward(
            self.parameters, outputs, output_gradients, nodes, self._stale_range
        )
        return partial(self._validator.record_gradient_versions, self.parameters)

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        token = current_checks.set(self.step.checks)
        try:
            with torch.no_grad():
                yield
        finally:
            current_checks.reset(token)

    def _advance_generator(self, point: Point | None) -> None:
        checks, self._request = self.step.checks, None
        try:
            with self._defer_errors():
                request = self._generator.send(point)  # type: ignore[arg-type]
                self._radius = (
                    None if request.displacement is None else request.displacement.length()
                )
        except StopIteration as stop:
            self.update = stop.value or self.update
            if self.update.divisor is not None:
                divisor = scalars.to_scalar(self.update.divisor, self.step.device)
                bounded = divisor.clamp_max(1) if torch.is_tensor(divisor) else min(divisor, 1)
                checks.require_positive(bounded, Check("the step's divisor is not positive"))
            return
        if self._radius is not None:
            checks.require_finite(self._radius, Check("the perturbation's norm is not finite"))
        # The other ranks do not know of a rank-local failure yet, and expect another pass.
        if checks.failure is None or self._is_rank_local:
            self._request = request

    def _run_extra_pass(self, request: Request, closure: Closure, *, is_auxiliary: bool) -> None:
        """Run a pass without side effects. An auxiliary pass uses other data than the step's."""
        if self.pass_count:
            self._initial_state.restore(objects=self._has_changed_objects())
        self._clear_gradients()
        search_graph = is_auxiliary or not self._has_searched_graph
        with (
            self.external.preserve_gradients(search_graph=search_graph),
            self._use_independent_rngs() if is_auxiliary else self._rng_state.replay(),
            self._inspect_backward_if(bool(self._validator) and not search_graph),
            self._enter_pass(request, is_replay=True, is_auxiliary=is_auxiliary),
        ):
            output = closure()
        if is_auxiliary and request.closure is None:
            # `aim` is the closure that runs at x, so its loss and module state are the step's.
            self.aim_output = detach_output(output)
            self.parameters.parallel.reshard()
            self._final_state = self._save_final_state()
        self._process_pass_result(request, output)

    @contextmanager
    def _use_independent_rngs(self) -> Iterator[None]:
        with preserve_rng_state(self._rng_devices):
            labels = "aside", self.pass_count, self.parameters.parallel.rank
            seed_global_rngs(self.step.derive_seed(*labels), self._rng_devices)
            yield

    @contextmanager
    def _enter_pass(
        self,
        request: Request,
        *,
        is_replay: bool,
        is_auxiliary: bool = False,
        reentrant: bool = False,
    ) -> Iterator[None]:
        parallel, module_state = self.parameters.parallel, self._workspace.module_state
        self.is_replay = is_replay
        self._is_rank_local = self._writer.has_local_updates or (
            request.aims and self.step.per_rank
        )
        perturbation = _NO_CONTEXT
        if request.displacement is not None:
            perturbation = self._workspace.perturber.apply_perturbation(
                self.parameters,
                request.displacement,
                self.step.checks.is_valid,
                partial(self._create_rounding_generator, self.pass_count),
                keep_writes=not is_replay,
            )
            request.displacement = request.displacement if reentrant else None
        token = current_pass_runner.set(self)
        try:
            with (
                perturbation,
                parallel.enter_pass(is_rank_local=self._is_rank_local, is_auxiliary=is_auxiliary)
                if parallel.is_initialized
                else _NO_CONTEXT,
                _NO_CONTEXT
                if self._final_state
                else module_state.detect_writes(self._initial_state),
                torch.enable_grad(),
            ):
                yield
        finally:
            current_pass_runner.reset(token)

    def _create_rounding_generator(self, pass_index: int, device: torch.device) -> torch.Generator:
        return self.step.create_generator(device, "rounding", pass_index)

    def _clear_gradients(self) -> None:
        """Free the previous pass's gradient, unless the next perturbation still needs it."""
        if self._request and self._request.displacement is not None:
            self._request.displacement = self._request.displacement.kept(across_passes=False)
        if self._gradient is not None:
            self._gradient.free()
        self.parameters.clear_gradients()

    def _process_pass_result(self, request: Request, output: object) -> None:
        parameters, checks, device = self.parameters, self.step.checks, self.step.device
        self.pass_count += 1
        parameters.parallel.reshard()
        if parameters.parallel.needs_discovery:
            validate_parallelism(parameters, self.step.per_rank)
        loss, parts = extract_loss(output, device), parameters.get_gradients()
        has_no_gradient = parts and all(part is None for part in parts)
        if has_no_gradient and not (isinstance(loss, float) and math.isnan(loss)):
            raise RuntimeError(
                f"The closure gave no gradient to any parameter. It must call backward:"
                f"{CLOSURE_EXAMPLE}\nIf it does, the optimizer holds other tensors than the model. "
                "Build it after fully_shard or any other call that replaces parameters."
            )
        if self._validator:
            with self._defer_errors():
                self._validator.record_pass(parameters, loss, self.loss_scale)
        inverse_weight = scalars.divide_by_norm(1.0, self._get_loss_weight(request))
        loss = scalars.multiply_scalars(loss, inverse_weight)
        with torch.no_grad():
            local_values = loss, parameters.compute_local_norm(parts)
        loss, norm = parameters.reduce_pass_results(*local_values, checks)
        factor = scalars.divide_scalars(inverse_weight, self.loss_scale)
        grad_norm = scalars.multiply_scalars(norm, factor)
        factor = scalars.multiply_scalars(parameters.sign, factor)
        if not request.trial:
            checks.require_finite(loss, Check(f"the loss of pass {self.pass_count} is not finite"))
            reason = f"the gradient of pass {self.pass_count} is not finite"
            checks.require_finite(grad_norm, Check(reason, is_overflow=True))
        if request.closure is None:
            self.statistics.passes.append((loss, grad_norm, self._radius))
            self._writer.record_layout(parts)
        if (
            (self.pass_count - self._first_pass_index) % _PASSES_PER_FORCED_READ == 0
            and not self.step.inputs.is_captured
            and not self._is_rank_local
        ):
            checks.read()
        if checks.failure is not None:
            self._request = None
            return
        joint_loss = scalars.multiply_scalars(parameters.sign, loss)
        loss, norm = local_values if self._is_rank_local else (loss, norm)
        self._gradient = Vector(parameters, parts, factor, norm, is_gradient=True)
        gradient = self._gradient.kept() if request.keep else self._gradient
        loss = scalars.multiply_scalars(parameters.sign, loss)
        if self.statistics.estimator and request.closure is None:
            self.statistics.estimator.record_pass(loss, gradient, self._radius)
        self._advance_generator(Point(loss, joint_loss, gradient, self.step))


def detach_output(output: Any) -> Any:
    """Copy a closure's output, because a later pass may overwrite it, as CUDA graphs do."""
    if isinstance(output, torch.Tensor):
        return output.detach().clone()
    return _compat.tree_map_only(torch.Tensor, detach_output, output)
