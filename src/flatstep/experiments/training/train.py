"""`flatstep.train`, the entry point of a training run."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from flatstep.errors import InputError
from flatstep.experiments.config import Settings
from flatstep.experiments.data.builder import DatasetBuilder
from flatstep.experiments.data.dataset import Dataset
from flatstep.experiments.runtime import init_distributed, select_device
from flatstep.experiments.sweeps.spec import format_values
from flatstep.experiments.training.default_recipe import uses_standard_recipe
from flatstep.experiments.training.results import Result
from flatstep.experiments.training.run import TrainingProgress, open_run
from flatstep.experiments.training.run_directory import RunDirectory
from flatstep.experiments.training.tensorboard import open_tensorboard

_DEFAULT_SETTINGS = Settings()
_logger = logging.getLogger(__name__)


def train(
    settings: Settings = _DEFAULT_SETTINGS,
    out: str | Path | None = None,
    *,
    device: str | None = None,
    distributed: bool = False,
    tensorboard: bool = False,
    on_step: Callable[[TrainingProgress], None] | None = None,
) -> Result:
    """Train a classifier, as ``flatstep train`` does.

    Repeating the call resumes an interrupted run, or returns the stored result of a completed one.

    Args:
        settings: The dataset, the model, the method and their hyperparameters.
        out: The run directory. The default is under ``runs/``, named after the settings.
        device: A torch device. The default is the available accelerator, otherwise the CPU.
        distributed: Train with data parallelism across the processes that torchrun started.
        tensorboard: Also write TensorBoard logs to the run directory.
        on_step: A callback that receives the progress after every step.

    Returns:
        The result of the run. Divergence is reported in its `status`, and raises no exception.

    Raises:
        InputError: If the data, the model, the device or the run directory is invalid.
        OSError: If a file cannot be read or written.
    """
    if tensorboard and find_spec("tensorboard") is None:
        raise InputError("--tensorboard requires the tensorboard package: pip install tensorboard")
    with init_distributed(select_device(device), distributed) as context, ExitStack() as stack:
        checksum = context.run_on_primary(lambda: _read_stored_checksum(out))
        prepare = partial(
            DatasetBuilder().prepare_dataset, device=context.device, stored_checksum=checksum
        )
        prepared = prepare(settings)
        if context.run_on_primary(lambda: uses_standard_recipe(settings, prepared, out)):
            prepared = prepare(replace(settings, recipe="standard"))
        _logger.info("%s", _describe_dataset(prepared.data))
        if prepared.settings.model != "mlp":
            _logger.info("%s", _describe_recipe(prepared.settings))
        run = stack.enter_context(open_run(prepared, out, context))
        if run.result:
            _logger.info("This run has already ended.")
        log_epoch = None
        if tensorboard and context.is_primary:
            log_epoch = stack.enter_context(open_tensorboard(run.directory.path / "tensorboard"))
        for event in run.iter_events():
            if isinstance(event, TrainingProgress):
                if on_step and context.is_primary:
                    on_step(event)
            elif log_epoch:
                log_epoch(event)
        result = run.finalize_run()
    if skipped_count := sum(row.skipped_steps for row in result.history):
        _logger.warning("Skipped %d steps, whose loss or gradient was not finite.", skipped_count)
    return result


def _read_stored_checksum(out: str | Path | None) -> str | None:
    """Return the data checksum of the run in `out` if it may use version 1 of the decoder."""
    directory = RunDirectory(Path(out or "").expanduser())
    return directory.read_metadata()["data"]["sha256"] if out and directory.has_format_1 else None


def _describe_recipe(settings: Settings) -> str:
    names = "base", "lr", "rho", "momentum", "weight_decay", "schedule", "epochs", "batch_size"
    values = {name: value for name in names if (value := getattr(settings, name))}
    return f"Recipe {settings.recipe}: {format_values(values)}"


def _describe_dataset(data: Dataset) -> str:
    names = ", ".join(map(repr, data.classes[:3])) + ", ..." * (len(data.classes) > 3)
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
    return f"{len(data.classes)} classes ({names}); examples: {sizes}"
