"""The base class of every method, which implements the ``torch.optim.Optimizer`` interface."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, TypedDict

from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from flatstep import _compat
from flatstep.engine import validation
from flatstep.engine.base_adapters import ScalingTarget
from flatstep.engine.closure_validation import LIGHTNING_HINT, validate_closure
from flatstep.engine.combined_optimizer import get_bases
from flatstep.engine.migration_errors import ATTRIBUTE_HINTS, validate_argument_order
from flatstep.engine.optimizer_state import MethodState
from flatstep.engine.statistics import StepRecord
from flatstep.engine.step_context import Closure, Passes, Step
from flatstep.engine.step_engine import StepEngine
from flatstep.engine.validation import Base, Model, Schedule, validate_integer

_NO_PASSES_MESSAGE = f"""\
step() was called, but no passes have run: flatstep evaluates the loss itself. Write
    opt.step(closure)
or, in place of loss.backward(),
    opt.backward(closure)
{LIGHTNING_HINT}
In Transformers, use flatstep.integrations.transformers.FlatstepTrainer.
In Accelerate, use flatstep.integrations.accelerate.FlatstepBackward."""


class Options(TypedDict, total=False):
    """The keyword arguments that every method passes on to `Method`."""

    every: int
    start: int
    perturb: Iterable[Tensor] | None
    per_rank: bool
    per_micro_batch: bool
    measure_every: int | None
    max_skips: int
    process_group: Any


def _forward_to_base(name: str) -> Any:
    """Return a property that reads and writes an attribute of the base optimizer."""
    return property(
        lambda self: getattr(self.base, name, {}),
        lambda self, value: setattr(self.base, name, value),
    )


class Method(Optimizer):
    """An optimizer that evaluates the gradient at a perturbed point, and updates the original one.

    A subclass implements `passes`. ``param_groups``, ``state`` and ``defaults`` are those of the
    base optimizer.

    Args:
        base: The optimizer that updates the parameters. Its ``lr`` is the step size. A list of
            optimizers, such as Muon and AdamW, shares one perturbation.
        model: Every module that the closure calls: one, a list, or None for bare tensors.
        rho: The size of the perturbation, or a function from the step index to it.
        every: Perturb only in every k-th step. The other steps have ``rho=0``.
        start: The index of the first perturbed step.
        perturb: The parameters to perturb, by default all. All parameters are still trained.
        per_rank: Under DDP, compute each rank's perturbation from its own batch.
        per_micro_batch: Compute each micro-batch's perturbation from its own gradient.
        measure_every: Add the distortion, the curvature and the loss increase to `last` in every
            n-th perturbed step. That takes no extra pass, but one more copy of the gradient.
        max_skips: Raise `DivergenceError` when skipped steps outnumber valid ones by this many.
        process_group: The ranks that train this model, if your own code averages the gradients.
            With DDP or FSDP2, leave it unset.
        seed: The seed of the random numbers that the method draws.

    Raises:
        TypeError: If `base` is not an optimizer, or `model` does not consist of modules.
        ValueError: If an option is out of range, or `base` needs more than ``.grad`` to step.
    """

    aims = False
    """Whether earlier passes only determine the perturbation, as ``aim=`` requires."""
    is_separable = False
    """Whether updates from parts of a batch may be averaged, as `per_rank` and `per_micro_batch`
    require of a method that does not set `aims`."""
    remembers: tuple[str, ...] = ()
    """The names of the vectors that the method stores from step to step."""
    samples_data = False
    """Whether `passes` uses `Step.aside`, whose Python code `CapturedStep` cannot repeat."""
    apply_to: ScalingTarget | None = None
    """What the divisor of an `Update` divides. If None, it is chosen for the base optimizer."""

    param_groups = _forward_to_base("param_groups")
    state = _forward_to_base("state")
    defaults = _forward_to_base("defaults")

    def __init__(
        self,
        base: Base,
        model: Model,
        rho: Schedule,
        *,
        every: int = 1,
        start: int = 0,
        perturb: Iterable[Tensor] | None = None,
        per_rank: bool = False,
        per_micro_batch: bool = False,
        measure_every: int | None = None,
        max_skips: int = 25,
        process_group: Any = None,
        seed: int = 0,
    ) -> None:
        self.base = base = validation.combine_bases(base)
        self.modules = validation.validate_model(model)
        self.rho = validation.validate_schedule("rho", rho)
        self.every = validate_integer("every", every, 1)
        self.start = validate_integer("start", start, 0)
        self.perturb = None if perturb is None else validation.validate_perturb(perturb)
        self.per_rank, self.process_group = per_rank, process_group
        self.measure_every = (
            None if measure_every is None else validate_integer("measure_every", measure_every, 1)
        )
        self.per_micro_batch = per_micro_batch
        for option in ("per_rank", "per_micro_batch"):
            if getattr(self, option):
                is_supported = self.aims or self.is_separable
                validation.validate_option_support(self, f"{option}=True", is_supported)
        state = MethodState(
            base, type(self).__name__, validate_integer("seed", seed, 0), self.remembers
        )
        self.engine = StepEngine(state, validate_integer("max_skips", max_skips, 1))
        self.__setstate__({})  # Optimizer.__init__ would replace the base's groups and state

    def passes(self, step: Step) -> Passes:
        """Yield a request for each gradient, and optionally return an `Update`."""
        raise NotImplementedError

    def unperturbed(self, step: Step) -> Passes:
        """Like `passes`, for a step with ``rho=0``. By default it is the base optimizer's step."""
        yield step.here()
        return None

    def get_graph_key(self, index: int) -> Hashable:
        """Return the values on which `passes` branches at ``step.index == index``.

        `CapturedStep` records one graph per key. Override this if `passes` reads ``step.index``.
        """
        return None

    def get_rho(self, index: int) -> float:
        """Return rho at a step index, taking `every` and `start` into account."""
        is_perturbed = index >= self.start and (index - self.start) % self.every == 0
        return validation.evaluate_schedule("rho", self.rho, index) if is_perturbed else 0.0

    def get_step_kind(self, index: int) -> tuple[bool, bool]:
        """Return whether the step at `index` is perturbed, and whether it is measured."""
        is_perturbed, interval = self.get_rho(index) > 0, self.measure_every
        return is_perturbed, bool(
            is_perturbed and interval and (index - self.start) // self.every % interval == 0
        )

    @property
    def last(self) -> StepRecord | None:
        """The statistics of the last step, or None before the first."""
        return self.engine.last

    @property
    def steps_taken(self) -> int:
        """The index of the next step, which counts skipped steps too. Checkpoints store it."""
        return self.engine.state.step_index

    @property
    def skipped_steps(self) -> int:
        """The number of steps that this object has skipped. Reading it waits for the device."""
        return self.engine.skip_tracker.count_skipped_steps()

    def check(self) -> None:
        """Wait for the device, and warn or raise now for the steps that it has skipped.

        With a fused base optimizer on an accelerator, that otherwise happens up to 32 steps later.

        Raises:
            DivergenceError: If skipped steps outnumber valid steps by `max_skips`.
        """
        self.engine.skip_tracker.check()

    @_compat.disable_dynamo  # a compiled model inside still runs compiled
    def backward(
        self, closure: Closure, *, scaler: GradScaler | None = None, aim: Closure | None = None
    ) -> Any:
        """Run all passes, restore the parameters, and leave the update direction in ``.grad``.

        This replaces ``loss.backward()``. Clip the gradients as usual, then call `step`.

        Args:
            closure: Computes the step's loss, calls backward and returns the loss, or a tuple that
                starts with the loss.
            scaler: The scaler, if the closure calls ``scaler.scale(loss).backward()``.
            aim: A cheaper closure for the first pass, such as one on a quarter of the batch.

        Returns:
            What the closure returned in the first pass, detached.

        Raises:
            DivergenceError: If skipped steps outnumber valid steps by `max_skips`.
            RuntimeError: If the closure is incorrect. The message shows the correct form.
        """
        validate_closure(closure)
        if aim is not None:
            validate_closure(aim)
            validation.validate_option_support(self, "aim=", self.aims)
        return self.engine.run_passes(self, closure, scaler, aim)

    def step(self, closure: Closure | None = None, *, aim: Closure | None = None) -> Any:
        """Take a whole step with `closure`, or complete the step that `backward` began.

        Args:
            closure: As for `backward`.
            aim: As for `backward`.

        Returns:
            What the closure returned in the first pass, or None without a closure.
        """
        output = None
        if closure is not None:
            output = closure() if self.engine.is_framework_step else self.backward(closure, aim=aim)
        self._apply_update()
        return output

    @_compat.disable_dynamo
    def _apply_update(self) -> None:
        engine, pending = self.engine, self.engine.pending
        found_inf, loss_scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        is_idle = pending is None or (pending.checks.failure and pending.lowers_scale)
        if is_idle and all(group.get("lr") == 0 for group in self.param_groups):
            self.base.step()  # distributed checkpointing makes the base create its state this way
        elif pending is None:
            if not engine.is_framework_step:
                raise RuntimeError(_NO_PASSES_MESSAGE)
        elif pending.scaler is None and found_inf is not None:
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            engine.pending = None
            raise RuntimeError(
                "A GradScaler is stepping this optimizer, but backward() did not receive it, so "
                "the perturbation was computed from scaled gradients. Write\n"
                "    opt.backward(closure, scaler=scaler)"
            )
        else:
            if pending.scaler:
                self._report_overflow(pending.scaler, found_inf)
            engine.apply_update(self.apply_to, found_inf, loss_scale)

    def _report_overflow(self, scaler: GradScaler, found_inf: Tensor | None) -> None:
        """Make `scaler` react to overflow only, and not to every non-finite gradient."""
        scaler_state, pending = _compat.get_scaler_state(scaler, self), self.engine.pending
        assert pending is not None
        if found_inf is not None:
            for flag in scaler_state["found_inf_per_device"].values():
                flag.copy_(found_inf * pending.checks.is_valid + pending.lowers_scale)
        elif scaler_state["stage"] is OptState.READY:
            raise RuntimeError(
                "The gradients still include the loss scale. In place of opt.step(), write\n"
                "    scaler.step(opt); scaler.update()"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, and discard the step that `backward` began."""
        self.engine.discard_update()
        self.base.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group to the base optimizer."""
        validation.validate_group(self.base, param_group)
        self.base.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the base optimizer's state dict, with the method's state added."""
        for hook in _compat.get_optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        state_dict = self.engine.state.state_dict()
        for hook in _compat.get_optimizer_hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this method, or of the plain base optimizer.

        Raises:
            ValueError: If another method or a later version of flatstep has saved it.
        """
        state_dict = state_dict.copy()
        for hook in _compat.get_optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        self.engine.state.load_state_dict(state_dict)
        self.engine.pending = None
        for hook in _compat.get_optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            # Before __init__, whose signature would reject the call without this message.
            validate_argument_order(cls.__name__, args, kwargs)
            return super().__new__(cls)

        def __getattr__(self, name):
            if name == _compat.AMP_PROTOCOL_FLAG:
                # If true, a GradScaler calls step() and passes its tensors. A deferred step needs
                # them, and a step without scaler= raises on them.
                pending = self.engine.pending
                is_expected = pending and (pending.is_deferred or not pending.scaler)
                return bool(is_expected) and not self.engine.is_framework_step
            # Frameworks look for these on ZeRO and schedule-free optimizers.
            if name in ("consolidate_state_dict", "train", "eval"):
                calls = [getattr(b, name) for b in get_bases(self.base) if hasattr(b, name)]
                if calls:
                    return partial(_call_functions, calls)
            class_name = type(self).__name__
            hint = ATTRIBUTE_HINTS.get(name, "").format(name=class_name)
            raise AttributeError(f"{class_name!r} object has no attribute {name!r}. {hint}".strip())

    def __getstate__(self) -> dict[str, Any]:
        # Like torch, omit the hooks and a scheduler's wrapper of `step`, which are bound to us.
        entries = vars(self).items()
        return {
            k: v
            for k, v in entries
            if k != "step" and not k.startswith(_compat.OPTIMIZER_HOOK_PREFIX)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        method_state = self.engine.state
        hooks: dict[str, Callable[..., None] | None] = {
            "step_pre": self.engine.before_base_step,
            "step_post": method_state.list_vectors_in_state if self.remembers else None,
            "state_dict_pre": method_state.copy_numbers_to_host,
            "load_state_dict_post": method_state.adopt_base_state,
        }
        for base, (kind, hook) in product(get_bases(self.base), hooks.items()):
            with suppress(AttributeError):  # a wrapper such as Lookahead may lack the hook table
                if hook:
                    getattr(base, f"register_{kind}_hook")(_create_weak_hook(hook, kind))


def _call_functions(functions: list[Callable[..., object]], *args: Any, **kwargs: Any) -> None:
    for function in functions:
        function(*args, **kwargs)


def _create_weak_hook(method: Callable[..., None], kind: str) -> Callable[..., None]:
    """Return a hook that does not keep the engine, and its copy of the parameters, alive."""
    reference, argument_count = weakref.WeakMethod(method), int(kind == "step_post")
    return lambda *args: alive(*args[:argument_count]) if (alive := reference()) else None
