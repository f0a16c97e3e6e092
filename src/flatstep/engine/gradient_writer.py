"""Writes a method's update direction to ``.grad``, where the base optimizer reads it."""

from dataclasses import replace

import torch

from flatstep.engine import scalars
from flatstep.engine.distributed import wrap_local_shard
from flatstep.engine.parameter_set import Parts
from flatstep.engine.scalars import Scalar
from flatstep.engine.step_context import Step, Update
from flatstep.engine.vector import Vector


class GradientWriter:
    """Gives ``.grad`` the loss scale and the layout that a plain backward pass would give it.

    Attributes:
        has_local_updates: Whether each rank computes its own update, so that they are averaged.
    """

    def __init__(self, step: Step, loss_scale: Scalar, has_local_updates: bool) -> None:
        self.has_local_updates = has_local_updates
        self._step, self._loss_scale = step, loss_scale
        self._is_missing_by_pass: list[list[bool]] = []
        self._sparse_dims: dict[int, int] = {}

    def record_layout(self, parts: Parts) -> None:
        """Record which gradients of a pass on the step's batch are missing or sparse."""
        self._is_missing_by_pass.append([part is None for part in parts])
        self._sparse_dims |= {
            index: part.sparse_dim()
            for index, part in enumerate(parts)
            if part is not None and part.is_sparse
        }

    def write_update(self, update: Update, last_gradient: Vector) -> Update:
        """Write the direction, by default `last_gradient`. Return the update of all ranks."""
        if not self.has_local_updates:
            if update.direction:
                self._assign_gradients(update.direction, update)
            return update
        parameters = self._step.parameters
        if update.decoupled is not None:
            self._assign_gradients(update.decoupled, update)
            parameters.parallel.average_gradients()
            factor = scalars.divide_scalars(parameters.sign, self._loss_scale)
            update = replace(
                update, decoupled=Vector(parameters, parameters.get_gradients(), factor)
            )
        self._assign_gradients(update.direction or last_gradient, update)
        parameters.parallel.average_gradients()
        return update

    @torch.no_grad()
    def _assign_gradients(self, direction: Vector, update: Update) -> None:
        # Clipping writes to .grad, which must not alias the decoupled update or the method's state.
        other_ids = {
            id(part)
            for vector in (update.decoupled, *self._step.remembered.values())
            if isinstance(vector, Vector)
            for part in vector.parts
            if part is not None
        }
        is_shared = not (direction.is_gradient and other_ids.isdisjoint(map(id, direction.parts)))
        parameters = self._step.parameters
        scale = scalars.multiply_scalars(parameters.sign, self._loss_scale)
        parts = (direction * scale).evaluated(copy=is_shared)
        is_unused = map(all, zip(*self._is_missing_by_pass, strict=True))
        for index, (param, part) in enumerate(zip(parameters.params, parts, strict=True)):
            if next(is_unused) or part is None:
                param.grad = None  # as with the base optimizer alone, it is not updated
            else:
                dims = self._sparse_dims.get(index)
                param.grad = wrap_local_shard(param, part.to_sparse(dims) if dims else part)
