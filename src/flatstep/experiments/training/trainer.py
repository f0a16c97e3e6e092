"""The training loop: optimizer steps, evaluation and checkpoint state."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor

from flatstep.engine.accumulation import accumulate
from flatstep.engine.cuda_graph import CapturedStep
from flatstep.engine.rng_state import derive_seed, seed_global_rngs
from flatstep.engine.statistics import StepRecord
from flatstep.errors import DivergenceError, InputError
from flatstep.experiments.data.builder import PreparedDataset
from flatstep.experiments.data.loader import BatchLoader
from flatstep.experiments.models import factory
from flatstep.experiments.models.validation import configure_memory_format, validate_batch_memory
from flatstep.experiments.registry import METHODS
from flatstep.experiments.runtime import DistributedContext
from flatstep.experiments.training import auto_tune, evaluation, objective
from flatstep.experiments.training.optimizer_factory import build_optimizer, set_learning_rate
from flatstep.experiments.training.results import EpochMetrics, find_best_epoch
from flatstep.experiments.training.step_log import StepLog
from flatstep.experiments.training.weight_average import WeightAverage

# A finite mean loss above this multiple of ln(class count) counts as divergence.
_DIVERGENCE_LOSS_FACTOR = 1000
_BATCH_NORM_BATCH_COUNT = 50


class Trainer:
    """Holds the model, the optimizer and the data of a run, and trains one epoch at a time.

    Each epoch reseeds the random number generators from the seed and the epoch index, so
    checkpoints contain no RNG state.

    Attributes:
        auto_tuned_values: The values that ``auto`` selected. They are also set in `settings`.
        step_count: The total number of steps in the run.
        min_loss: The lower bound of the training loss if it is above 0, otherwise None.
        test_predictions: The predicted classes in the last evaluation, if there was one.
    """

    def __init__(self, prepared: PreparedDataset, context: DistributedContext) -> None:
        settings, class_count = prepared.settings, len(prepared.data.classes)
        assert settings.model is not None
        assert settings.epochs is not None
        self.settings, self.context, self.epoch_count = settings, context, settings.epochs
        self.history: list[EpochMetrics] = []
        self.best_weights: dict[str, Tensor] | None = None
        self.test_predictions: Tensor | None = None
        self.gradient_evaluations, self.train_seconds = 0, 0.0
        self.loader = loader = BatchLoader(prepared, context)
        self.step_count = self.epoch_count * len(loader.batch_slices)
        self._max_loss = _DIVERGENCE_LOSS_FACTOR * math.log(class_count)

        input_bytes = 4 * math.prod(prepared.input_shape)
        validate_batch_memory(loader.micro_batch_size * input_bytes, context.device)
        seed_global_rngs(derive_seed(settings.seed, "weights"))
        model = factory.build_model(settings.model, prepared.input_shape, class_count)
        self.model = model.to(context.device)
        has_single_examples = settings.accumulate > 1 and loader.micro_batch_size == 1
        if has_single_examples and evaluation.find_norm_layers(model):
            raise InputError(
                f"With --accumulate {settings.accumulate}, a micro-batch has one example, and "
                "batch norm requires two. Lower --accumulate."
            )
        inputs, _ = loader.get_fixed_batch(2)
        batch_scale = (
            loader.micro_batch_size / len(inputs) / (2 if settings.precision == "bf16" else 1)
        )
        transform = loader.transform
        transform.memory_format, transform.logit_count = configure_memory_format(
            model, inputs, class_count, batch_scale
        )
        self.min_loss = objective.compute_min_loss(settings, transform.logit_count)
        self._average = WeightAverage(model, settings.ema) if settings.ema else None
        self._evaluated_model = self._average.model if self._average else model
        self.auto_tuned_values: dict[str, Any] | None = None
        if settings.auto:
            selection = context.run_on_primary(self._select_hyperparameters)
            self.auto_tuned_values, self.gradient_evaluations = selection
        self._ddp_model = context.wrap_model(model)
        self._build_optimizer()

    def _select_hyperparameters(self) -> tuple[dict[str, float], int]:
        settings, model = self.settings, self.model.train()
        inputs, labels = self.loader.get_fixed_batch(self.loader.batch_size // settings.accumulate)

        def compute_excess_loss() -> Tensor:
            return objective.compute_loss(model(inputs), labels, settings) - (self.min_loss or 0)

        return auto_tune.select_hyperparameters(
            settings, model, compute_excess_loss, self.step_count
        )

    def _build_optimizer(self) -> None:
        self.settings = replace(self.settings, auto=False, **self.auto_tuned_values or {})
        self.optimizer = build_optimizer(self.settings, self.model, self.step_count, self)
        self._captured_step: CapturedStep | None = None
        if self.settings.capture:
            loss_fn, prepare = self._compute_loss_and_correct_count, self.loader.transform
            try:
                self._captured_step = CapturedStep(self.optimizer, loss_fn, prepare=prepare)
            except ValueError as error:
                raise InputError(f"--capture: {error}") from error

    def run_epoch(self) -> Iterator[None]:
        """Train one epoch and yield after each step. Then append its metrics to `history`.

        Raises:
            DivergenceError: If too many steps are skipped, or a loss is non-finite or too large.
        """
        start_time, epoch = time.perf_counter(), len(self.history) + 1
        log = StepLog(self.loader.batch_slices, self.context)
        try:
            for index, (record, correct_count) in enumerate(self.iter_steps(epoch - 1)):
                log.record_step(index, record, correct_count)
                yield
            metrics = log.compute_metrics()
        finally:
            seconds = time.perf_counter() - start_time
            self.train_seconds += seconds
        if not metrics["train_loss"] < self._max_loss:
            raise DivergenceError(f"The training loss reached {metrics['train_loss']:.3g}.")
        skipped_count = metrics["skipped_steps"] + sum(row.skipped_steps for row in self.history)
        if skipped_count > self.step_count / 2:
            raise DivergenceError(
                f"{skipped_count} of {self.step_count} steps were skipped, because a loss or a "
                "gradient was not finite."
            )
        if METHODS[self.settings.method].is_one_pass:
            self._recompute_batch_norm()  # the statistics are those of perturbed weights
        metrics |= self.evaluate_model() | {"gradient_evaluations": self.gradient_evaluations}
        if epoch == self.epoch_count and metrics["test_loss"] > self._max_loss:
            raise DivergenceError(f"The test loss reached {metrics['test_loss']:.3g}.")
        self.history.append(EpochMetrics(epoch=epoch, seconds=seconds, **metrics))
        if find_best_epoch(self.history) is self.history[-1]:
            self.best_weights = self.copy_weights()

    def iter_steps(self, epoch_index: int = 0) -> Iterator[tuple[StepRecord, Tensor]]:
        """Train one epoch, and yield each step's record and number of correct predictions."""
        settings, context, loader = self.settings, self.context, self.loader
        seed_global_rngs(derive_seed(settings.seed, "model", epoch_index, context.rank))
        if context.device.type == "cpu" and settings.precision == "bf16":
            factory.enable_fused_batch_norm(self.model, self.epoch_count * loader.pixels_per_epoch)
        self.model.train()
        first_index = epoch_index * len(loader.batch_slices)
        for index, (batch, weight) in enumerate(loader.iter_batches(epoch_index), first_index):
            set_learning_rate(self.optimizer, settings, index, len(loader.batch_slices))
            if self._captured_step:
                _, correct_count = self._captured_step(*batch)
            else:
                correct_count = self._run_step(*loader.transform(*batch), weight)
            if self._average:
                self._average.update_weights(index + 1)
            assert self.optimizer.last is not None
            # With per_micro_batch, the optimizer counts the passes of each micro-batch.
            micro_batch_count = (
                len(loader.divide_batch(len(batch[1]))) if settings.per_micro_batch else 1
            )
            self.gradient_evaluations += math.ceil(self.optimizer.last.passes / micro_batch_count)
            yield self.optimizer.last, correct_count
        self.optimizer.check()

    def _run_step(self, inputs: Tensor, targets: Tensor, loss_weight: float) -> Tensor:
        """Take one optimizer step, and return the correct count of its first full-batch pass."""
        correct_counts: dict[int, Tensor] = {}

        def compute_weighted_loss(is_counted: bool, rows: slice) -> Tensor:
            loss, correct_count = self._compute_loss_and_correct_count(inputs[rows], targets[rows])
            if is_counted:
                correct_counts.setdefault(rows.start, correct_count)
            return loss * loss_weight

        def create_closure(size: int) -> Any:
            slices = self.loader.divide_batch(size)
            loss_fn = partial(compute_weighted_loss, size == len(targets))
            return accumulate(loss_fn, slices, weights=[rows.stop - rows.start for rows in slices])

        fraction, size = self.settings.aim or 1, len(targets)
        aim = create_closure(min(size, max(2, round(fraction * size)))) if fraction < 1 else None
        self.optimizer.step(create_closure(size), aim=aim)
        first, *others = correct_counts.values()
        return sum(others, first)

    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the training loss on `batch`."""
        return self._compute_loss_and_correct_count(*batch)[0]

    def _compute_loss_and_correct_count(
        self, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, ...]:
        logits = objective.compute_logits(self._ddp_model, inputs, self.settings)
        loss = objective.compute_loss(logits, targets, self.settings)
        return loss, objective.count_correct(logits, targets)

    def _recompute_batch_norm(self) -> None:
        model = self._evaluated_model
        batches = itertools.islice(self.loader.iter_micro_batches(), _BATCH_NORM_BATCH_COUNT)
        run_forward = partial(objective.compute_logits, model, settings=self.settings)
        evaluation.recompute_batch_norm(model, batches, run_forward)

    def evaluate_model(self) -> dict[str, Any]:
        """Return the loss and the accuracy on the validation and test splits."""
        model, loader, settings = self._evaluated_model, self.loader, self.settings
        self.context.broadcast_buffers(model.eval())

        def compute_logits(inputs: Tensor, labels: Tensor) -> Tensor:
            return objective.compute_logits(model, loader.transform(inputs, labels)[0], settings)

        metrics: dict[str, Any] = {"validation_loss": None, "validation_accuracy": None}
        for name, reader in loader.evaluation_readers.items():
            size = loader.evaluation_batch_size
            result = evaluation.evaluate_split(name, reader, compute_logits, size, self.context)
            metrics |= {f"{name}_loss": result.loss, f"{name}_accuracy": result.accuracy}
        self.test_predictions = result.predictions  # the test split is the last
        return metrics

    def copy_weights(self) -> dict[str, Any]:
        """Return a CPU copy of the state dict of the model that is evaluated."""
        return {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
            for name, value in self._evaluated_model.state_dict().items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the content of checkpoint.pt."""
        return {
            "model": self.model.state_dict(),
            "average": self._average and self._average.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "chosen": self.auto_tuned_values,
            "best_weights": self.best_weights,
            "history": [asdict(row) for row in self.history],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the trainer from the output of `state_dict`."""
        self.model.load_state_dict(state["model"])
        if self._average:
            self._average.model.load_state_dict(state["average"])
        self.auto_tuned_values = state.get("chosen")  # the selection can depend on the hardware
        self._build_optimizer()
        self.optimizer.load_state_dict(state["optimizer"])
        self.best_weights = state["best_weights"]
        self.history = [EpochMetrics(**row) for row in state["history"]]
        self.gradient_evaluations = self.history[-1].gradient_evaluations
        self.train_seconds = sum(row.seconds for row in self.history)
