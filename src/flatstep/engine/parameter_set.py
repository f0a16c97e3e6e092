"""The trainable parameters of a step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from flatstep._compat import get_module_tables
from flatstep.engine import scalars, tensor_ops
from flatstep.engine.distributed import ParallelContext, get_local_shard, is_sharded
from flatstep.engine.failure_tracking import Check, StepChecks
from flatstep.engine.object_graph import are_identical
from flatstep.engine.rng_state import get_initialized_devices
from flatstep.engine.scalars import Scalar

type Parts = list[Tensor | None]
"""One entry per trainable parameter: this rank's shard of a vector, or None for zero."""

_get_properties = attrgetter("requires_grad", "device")


class ParameterSet:
    """The parameters of some groups, with the properties that rarely change between steps.

    Attributes:
        owned: All parameters of the groups.
        params: The parameters that require gradients, without duplicates.
        perturbed_mask: Whether each of `params` may be perturbed, or None if all may.
        sign: -1 if the base optimizer maximizes, so that methods see the negated loss.
        device: The device of the step's scalars.
        current_step: A weak proxy of the `Step` that uses this object.
    """

    current_step: Any

    def __init__(
        self,
        groups: list[dict[str, Any]],
        modules: list[nn.Module],
        perturb: list[Tensor] | None = None,
        parallel: ParallelContext | None = None,
    ) -> None:
        self.modules, self._perturb = modules, perturb
        self.parallel = parallel or ParallelContext()
        self.owned: list[Tensor] = [param for group in groups for param in group["params"]]
        self.owned_ids = set(map(id, self.owned))
        self._properties = list(map(_get_properties, self.owned))
        self._group_sizes = [len(group["params"]) for group in groups]
        indices = {id(p): index for index, group in enumerate(groups) for p in group["params"]}
        self.params = list({id(p): p for p in self.owned if p.requires_grad}.values())
        self.group_indices = [indices[id(param)] for param in self.params]
        if not self.owned_ids.issuperset(selected_ids := set(map(id, perturb or ()))):
            raise ValueError(
                "perturb= contains a parameter that the base optimizer does not hold. Take both "
                "from the same model, after any call that replaces its parameters."
            )
        self.perturbed_mask = [id(p) in selected_ids for p in self.params] if perturb else None
        self.perturbed = self.select_perturbed(self.params)
        self.perturbed_ids = set(map(id, self.perturbed))
        self._maximize = {bool(group.get("maximize")) for group in groups}
        if len(self._maximize) > 1:
            raise ValueError("maximize must be the same in every group. Use two optimizers.")
        self.sign = -1.0 if True in self._maximize else 1.0
        devices = [param.device for param in self.params or self.owned]
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    def is_current(
        self, groups: list[dict[str, Any]], modules: list[nn.Module], perturb: list[Tensor] | None
    ) -> bool:
        """Whether these arguments would construct an equal object."""
        return (
            perturb is self._perturb
            and (modules is self.modules or are_identical(modules, self.modules))
            and [len(group["params"]) for group in groups] == self._group_sizes
            and {bool(group.get("maximize")) for group in groups} == self._maximize
            and are_identical(list(chain.from_iterable(g["params"] for g in groups)), self.owned)
            and list(map(_get_properties, self.owned)) == self._properties
            and self.parallel.is_current()
        )

    def select_perturbed[T](self, items: Sequence[T]) -> list[T]:
        """Given one item per trainable parameter, return those of the perturbed parameters."""
        return list(items if self.perturbed_mask is None else compress(items, self.perturbed_mask))

    @cached_property
    def names(self) -> list[str]:
        """The attribute name of each parameter in its module, or "" for a bare tensor."""
        names = {id(p): name for m in self.modules for name, p in get_module_tables(m)[1].items()}
        return [names.get(id(param), "") for param in self.params]

    @cached_property
    def qualified_names(self) -> list[str]:
        """The name of each parameter in ``named_parameters()``, or "" for a bare tensor."""
        children = {id(child) for module in self.modules for child in module.children()}
        roots = [module for module in reversed(self.modules) if id(module) not in children]
        names = {id(param): name for root in roots for name, param in root.named_parameters()}
        return [names.get(id(param), "") for param in self.params]

    @cached_property
    def _model_devices(self) -> set[torch.device]:
        tables = (get_module_tables(module)[1].values() for module in self.modules)
        return {p.device for p in chain(self.owned, *tables) if p is not None}

    def get_rng_devices(self) -> list[torch.device]:
        """Return the accelerator devices whose generators a pass may use."""
        devices = get_initialized_devices()
        if len(devices) <= 1:
            return devices
        current_index = torch.accelerator.current_device_index()
        return [d for d in devices if d in self._model_devices or d.index == current_index]

    @cached_property
    def has_cudnn_dropout(self) -> bool:
        """Whether cuDNN keeps a dropout state, which it reseeds when the RNG state is set."""
        has_rnn = any(isinstance(module, nn.RNNBase) and module.dropout for module in self.modules)
        return has_rnn and any(device.type == "cuda" for device in self._model_devices)

    def get_local_shards(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(map(get_local_shard, tensors)) if self.parallel.is_sharded else tensors

    def get_gradients(self) -> Parts:
        if self.parallel.is_sharded:
            return list(map(_get_local_gradient, self.params))
        return list(map(attrgetter("grad"), self.params))

    def clear_gradients(self) -> None:
        for param in self.owned:
            param.grad = None

    def _split_by_replica_count(self, *vectors: Parts) -> dict[int, list[list[Tensor]]]:
        """Return the parts that are not None in all vectors, by how many ranks hold each one."""
        if len(vectors) == 1 and not self.parallel.is_sharded:
            return {1: [[part for part in vectors[0] if part is not None]]}
        rows = defaultdict(list)
        for param, *row in zip(self.params, *vectors, strict=True):
            if all(part is not None for part in row):
                count = self.parallel.get_replica_count(param) if self.parallel.is_sharded else 1
                rows[count].append(row)
        return {n: list(map(list, zip(*group, strict=True))) for n, group in rows.items()}

    def compute_local_norm(self, parts: Parts) -> Scalar:
        """Return this rank's contribution to a norm, for `_reduce_norms`."""
        groups = self._split_by_replica_count(parts).items()
        norms = [
            scalars.divide_scalars(tensor_ops.compute_norm(*g), math.sqrt(n)) for n, g in groups
        ]
        return scalars.to_scalar(scalars.combine_norms(norms), self.device)

    def _reduce_norms(self, norms: Tensor) -> Scalar:
        """Return the norm over all ranks, given each rank's `compute_local_norm`."""
        norm = torch.linalg.vector_norm(norms) if self.parallel.is_sharded else norms.max()
        return scalars.to_scalar(norm, self.device)

    def reduce_pass_results(
        self, loss: Scalar, local_norm: Scalar, checks: StepChecks
    ) -> tuple[Scalar, Scalar]:
        """Return the mean loss and the gradient norm, and share any failure with all ranks."""
        if not self.parallel.is_initialized:
            return loss, local_norm
        marker = scalars.select_scalar(checks.is_valid, 0.0, math.nan)
        if not (columns := self.parallel.gather_scalars([loss, local_norm, marker], self.device)):
            return loss, local_norm
        losses, norms, markers = columns
        checks.require_finite(
            scalars.to_scalar(markers.sum(), self.device),
            Check("another rank's perturbation is not finite"),
        )
        return scalars.to_scalar(losses.mean(), self.device), self._reduce_norms(norms)

    def compute_norm(self, parts: Parts) -> Scalar:
        norm = self.compute_local_norm(parts)
        columns = self.parallel.requires_reduction and self.parallel.gather_scalars(
            [norm], self.device
        )
        return self._reduce_norms(columns[0]) if columns else norm

    def compute_dot(self, first: Parts, second: Parts, factor: Scalar) -> Scalar:
        """Return ``⟨factor·first, second⟩`` over all ranks."""
        groups = self._split_by_replica_count(first, second).items()
        dots = (tensor_ops.compute_dot(left, right, factor) / n for n, (left, right) in groups)
        dot = sum((scalars.to_scalar(dot, self.device) for dot in dots), 0.0)
        columns = self.parallel.requires_reduction and self.parallel.gather_scalars(
            [dot], self.device
        )
        if not columns:
            return dot
        total = columns[0].sum() if self.parallel.is_sharded else columns[0].mean()
        return scalars.to_scalar(total, self.device)


def _get_local_gradient(param: Any) -> Tensor | None:
    if param.grad is None:
        return None
    if is_sharded(param) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)  # a pending sum
    return get_local_shard(param.grad)
