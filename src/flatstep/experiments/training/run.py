"""A resumable run, which connects a `Trainer` to its `RunDirectory`."""

import itertools
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from flatstep.engine.rng_state import preserve_rng_state
from flatstep.errors import DivergenceError, SkippedStepWarning
from flatstep.experiments.data.builder import PreparedDataset
from flatstep.experiments.data.dataset import Dataset
from flatstep.experiments.models.validation import create_memory_error
from flatstep.experiments.runtime import DistributedContext
from flatstep.experiments.serialization import write_tensors
from flatstep.experiments.training import run_directory
from flatstep.experiments.training.confusion import Confusion
from flatstep.experiments.training.curves import plot_curves
from flatstep.experiments.training.results import EpochMetrics, Result, find_best_epoch
from flatstep.experiments.training.run_directory import RunDirectory, validate_output_directory
from flatstep.experiments.training.run_metadata import build_metadata, find_default_directory
from flatstep.experiments.training.trainer import Trainer

# Without a minimum interval, checkpointing would dominate epochs of a few milliseconds.
_MIN_CHECKPOINT_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class TrainingProgress:
    """The argument of the `on_step` callback.

    Attributes:
        title: The method, the model and the dataset, for display.
        folder: The run directory.
        steps_done: The number of completed steps, including those before a resume.
        steps: The total number of steps in the run.
        latest: The metrics of the last completed epoch; None during the first epoch.
    """

    title: str
    folder: Path
    steps_done: int
    steps: int
    latest: EpochMetrics | None


@contextmanager
def open_run(
    prepared: PreparedDataset, out: str | Path | None, context: DistributedContext
) -> Iterator["Run"]:
    """Lock the run directory `out`, and yield the run, restored from its checkpoint if any."""
    with preserve_rng_state(), torch.enable_grad(), ExitStack() as stack:
        # The history reports skipped steps.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=SkippedStepWarning))
        trainer = Trainer(prepared, context)
        metadata = build_metadata(trainer, prepared)
        path = Path(out).expanduser() if out else find_default_directory(prepared, metadata)
        validate_output_directory(path, prepared.settings.data)
        directory = RunDirectory(path)
        context.run_on_primary(lambda: stack.enter_context(directory.acquire_lock(metadata)))
        try:
            yield Run(trainer, directory, prepared.data)
        except torch.OutOfMemoryError as error:
            raise create_memory_error(f"{context.device} has") from error


class Run:
    """Trains epoch by epoch, and writes checkpoints and the final outputs.

    Attributes:
        result: The result, or None until the run has finished or diverged.
    """

    def __init__(self, trainer: Trainer, directory: RunDirectory, data: Dataset) -> None:
        self.directory, self._data = directory, data
        self._trainer, self._context, settings = trainer, trainer.context, trainer.settings
        self._title = f"{settings.method}, {settings.model} on {settings.data_name}"
        self._divergence_hint: str | None = None
        self.result = self._context.run_on_primary(directory.read_result)
        if not self.result and (state := self._context.run_on_primary(directory.read_checkpoint)):
            trainer.load_state_dict(state)

    @property
    def history(self) -> list[EpochMetrics]:
        """The metrics of the completed epochs."""
        return self.result.history if self.result else self._trainer.history

    def iter_events(self) -> Iterator[TrainingProgress | EpochMetrics]:
        """Train until the run ends or diverges, and yield after each step and each epoch.

        The metrics of the restored epochs come first.
        """
        yield from list(self.history)
        trainer, path = self._trainer, self.directory.path
        counter = itertools.count(len(self.history) * len(trainer.loader.batch_slices) + 1)
        checkpoint_time = -_MIN_CHECKPOINT_INTERVAL_SECONDS
        while not self.result and len(self.history) < trainer.epoch_count:
            latest = next(reversed(self.history), None)
            try:
                for _ in trainer.run_epoch():
                    yield TrainingProgress(
                        self._title, path, next(counter), trainer.step_count, latest
                    )
            except DivergenceError as error:
                self._divergence_hint = self._format_divergence_hint(error)
                return
            if time.monotonic() - checkpoint_time >= _MIN_CHECKPOINT_INTERVAL_SECONDS:
                self.save_checkpoint()
                checkpoint_time = time.monotonic()
            yield self.history[-1]

    def save_checkpoint(self) -> None:
        """Write checkpoint.pt and history.csv on rank 0, unless the run has a result."""
        if self._context.is_primary and not self.result:
            self.directory.write_checkpoint(self._trainer.state_dict())

    def finalize_run(self) -> Result:
        """Write the final outputs and return the result. `iter_events` must be exhausted."""
        if not (self.result or self._divergence_hint) and self._trainer.test_predictions is None:
            self._trainer.evaluate_model()  # the checkpoint was that of the last epoch
        self.result = self.result or self._context.run_on_primary(self._write_outputs)
        return self.result

    def _write_outputs(self) -> Result:
        trainer, path, hint = self._trainer, self.directory.path, self._divergence_hint
        if hint is None:
            self.save_checkpoint()
            write_tensors(path / run_directory.WEIGHTS_FILENAME, trainer.copy_weights())
            self._write_confusion()
        else:
            self.directory.write_history(self.history)
        if trainer.best_weights is not None:
            write_tensors(path / run_directory.BEST_WEIGHTS_FILENAME, trainer.best_weights)
        plot_curves(self.history, self._title, path / run_directory.CURVES_FILENAME)
        best = find_best_epoch(self.history)
        result = Result(
            status="diverged" if hint else "finished",
            epochs=len(self.history),
            test_accuracy=None if hint else self.history[-1].test_accuracy,
            best_epoch=best.epoch if best else None,
            best_validation_accuracy=best.validation_accuracy if best else None,
            best_epoch_test_accuracy=best.test_accuracy if best else None,
            gradient_evaluations=trainer.gradient_evaluations,
            train_seconds=trainer.train_seconds,
            hint=hint,
            folder=path,
            history=self.history,
            chosen=trainer.auto_tuned_values,
        )
        self.directory.write_result(result)  # must be last: result.json marks a completed run
        return result

    def _write_confusion(self) -> None:
        labels, predictions = self._data.splits["test"].labels, self._trainer.test_predictions
        assert predictions is not None
        self.directory.write_confusion(
            Confusion.from_predictions(self._data.classes, labels.tolist(), predictions.tolist())
        )

    def _format_divergence_hint(self, error: DivergenceError) -> str:
        settings = self._trainer.settings
        options = f"--lr {(settings.lr or 0) / 10:g}" + " or a smaller --rho" * bool(settings.rho)
        return f"{error.reason} Training stopped in epoch {len(self.history) + 1}. Try {options}."
