"""Sharpness at a run's final parameters, and curvature along its trajectory."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flatstep import diagnostics
from flatstep.diagnostics import CurvaturePoint, Envelope, Estimate, Slice
from flatstep.engine.rng_state import preserve_rng_state
from flatstep.engine.scalars import get_scalar_dtype
from flatstep.errors import DivergenceError, InputError
from flatstep.experiments.data.builder import DatasetBuilder
from flatstep.experiments.probing.options import ProbeOptions
from flatstep.experiments.runtime import DistributedContext
from flatstep.experiments.serialization import read_tensors
from flatstep.experiments.training.objective import compute_loss
from flatstep.experiments.training.run_directory import WEIGHTS_FILENAME
from flatstep.experiments.training.stored_run import StoredRun
from flatstep.experiments.training.trainer import Trainer
from flatstep.methods.curvature import GradientCurvature, LossCurvature

_TRAJECTORY_POINT_COUNT, _FINAL_POINT_COUNT = 16, 3
_MONTE_CARLO_SAMPLES = 20
_ENVELOPE_TOLERANCE = 0.02  # far below the variation between minibatches
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probe:
    """The measurements of one run. The field names are the keys in probe.json.

    The fields from `loss` to `plane` are measured at the final parameters, on a fixed sample of
    training examples.

    Attributes:
        top_eigenvalue: The largest eigenvalue of the Hessian.
        trace: The trace of the Hessian.
        line: The loss along one random direction.
        plane: The loss along two random directions.
        points: The minibatch curvatures along the trajectory and at the final parameters.
        by_gradient: The upper bound ``l0 + l1 * grad_norm`` that is fitted to `points`.
        by_loss: The upper bound ``h0 + h1 * loss`` that is fitted to `points`.
    """

    name: str
    test_accuracy: float
    loss: float
    top_eigenvalue: Estimate
    trace: Estimate
    worst_sharpness: float
    average_sharpness: Estimate
    line: Slice
    plane: Slice
    points: list[CurvaturePoint]
    by_gradient: Envelope[GradientCurvature]
    by_loss: Envelope[LossCurvature]


class ProbeTarget:
    """A finished run that is loaded for probing.

    Raises:
        InputError: If `run` has not finished, or its data or architecture has changed.
    """

    def __init__(
        self, run: StoredRun, data: str | Path | None, builder: DatasetBuilder, device: torch.device
    ) -> None:
        path, metadata, settings = run.directory.path, run.metadata, run.settings
        result = run.directory.read_result()
        if result is None or result.test_accuracy is None:
            status = "diverged" if result else "is unfinished"
            raise InputError(f"The run in {path} {status}, so it has no final weights to probe.")
        source = data or metadata["data"].get("path") or settings.data
        checksum = metadata["data"]["sha256"]
        self._prepared = builder.prepare_dataset(replace(settings, data=source), device, checksum)
        if self._prepared.checksum != checksum:
            raise InputError(f"The run in {path} was not trained on {source}. Pass its --data.")
        self._path, self._test_accuracy = path, result.test_accuracy
        self._context = DistributedContext(device)
        with preserve_rng_state():
            run.validate_model(self._build_trainer().model, self._prepared.input_shape)

    def measure_run(self, name: str, options: ProbeOptions) -> Probe:
        """Take all measurements, and label them `name`."""
        with preserve_rng_state(), torch.enable_grad():
            trainer = self._build_trainer()
            _logger.info("%s: curvature along the first %d steps", name, options.steps)
            points = list(_measure_trajectory(trainer, options.steps))
            trainer.model.load_state_dict(read_tensors(self._path / WEIGHTS_FILENAME))
            points += [_measure_curvature(trainer) for _ in range(_FINAL_POINT_COUNT)]
            _logger.info("%s: eigenvalue, trace, sharpness and slices at the final weights", name)
            model, radius, samples = trainer.model, options.radius, _MONTE_CARLO_SAMPLES
            loss_fn = _create_loss_fn(trainer, *trainer.loader.get_fixed_batch(options.sample))
            line = diagnostics.loss_slice(loss_fn, model, 1)
            return Probe(
                name,
                self._test_accuracy,
                float(line.losses[len(line.losses) // 2]),
                diagnostics.top_eigenvalues(loss_fn, model)[0],
                diagnostics.trace(loss_fn, model, samples=samples),
                diagnostics.worst_sharpness(loss_fn, model, radius, steps=8),
                diagnostics.average_sharpness(loss_fn, model, radius, samples=samples),
                line,
                diagnostics.loss_slice(loss_fn, model, 2, points=11),
                points,
                diagnostics.fit_gradient_curvature(points),
                diagnostics.fit_loss_curvature(points),
            )

    def _build_trainer(self) -> Trainer:
        return Trainer(self._prepared, self._context)


def _measure_trajectory(trainer: Trainer, max_steps: int) -> Iterator[CurvaturePoint]:
    """Repeat the start of the run and measure it, because intermediate weights are not stored."""
    count = min(max_steps, trainer.step_count)
    # Geometric spacing, because the loss decreases fastest at the start.
    measured_steps = np.geomspace(1, count, _TRAJECTORY_POINT_COUNT).round().astype(int)
    steps = itertools.chain.from_iterable(map(trainer.iter_steps, itertools.count()))
    yield _measure_curvature(trainer)
    with suppress(DivergenceError):  # the trajectory can differ on other hardware
        for step, _ in enumerate(itertools.islice(steps, count), start=1):
            if step in measured_steps:
                yield _measure_curvature(trainer)


def _measure_curvature(trainer: Trainer) -> CurvaturePoint:
    with preserve_rng_state():  # the following steps must match those of the original run
        torch.manual_seed(trainer.gradient_evaluations)
        trainer.gradient_evaluations += 1
        loss_fn = _create_loss_fn(trainer, *trainer.loader.sample_batch())
        return diagnostics.curvature_point(loss_fn, trainer.model, tolerance=_ENVELOPE_TOLERANCE)


def _create_loss_fn(trainer: Trainer, inputs: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    """Return the training loss above its minimum. Autocast would mask small differences."""
    settings, min_loss = trainer.settings, trainer.min_loss or 0
    dtype = get_scalar_dtype(inputs.device)
    return lambda: (
        compute_loss(trainer.model.train()(inputs).to(dtype), labels, settings) - min_loss
    )
