"""``flatstep train``."""

__lazy_modules__ = [
    "flatstep.experiments.training.results",
    "flatstep.experiments.training.run",
    "flatstep.experiments.training.run_directory",
    "flatstep.experiments.training.train",
]

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from flatstep.cli.console import error_output, output
from flatstep.cli.options import create_options_class, get_passed_options
from flatstep.experiments.config import Settings, format_flag
from flatstep.experiments.config_file import read_config
from flatstep.experiments.training.results import Result
from flatstep.experiments.training.run import TrainingProgress
from flatstep.experiments.training.run_directory import CURVES_FILENAME
from flatstep.experiments.training.train import train as run_training

if TYPE_CHECKING:
    _TrainOptions = Any
else:
    _TrainOptions = create_options_class(lambda annotation: annotation)

_DEFAULT_OPTIONS = _TrainOptions()
_SHORT_RUN_GRADIENT_EVALUATIONS = 100


def train(
    *,
    config: Path | None = None,
    options: Annotated[_TrainOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
    out: Path | None = None,
    device: str | None = None,
    tensorboard: bool = False,
) -> int:
    """Train a classifier. Repeating the command resumes an interrupted run.

    Under torchrun, training is data-parallel and --batch-size is the global batch size.

    Args:
        config: A TOML file with these options, in the format of flatstep sweep, or the name of an
            included one such as resnet20-cifar10-sam. Command-line flags override it.
        out: The run directory. The default is under runs/, named after the settings.
        device: A torch device, such as cpu or cuda:1. The default is the available accelerator,
            otherwise the CPU.
        tensorboard: Also write TensorBoard logs to the run directory.
    """
    flags = get_passed_options(options)
    settings = read_config(config, **flags) if config else Settings(**flags)
    distributed = "TORCHELASTIC_RUN_ID" in os.environ
    output.quiet = error_output.quiet = distributed and os.environ["RANK"] != "0"
    with closing(_ProgressDisplay()) as display:
        result = run_training(
            settings,
            out,
            device=device,
            distributed=distributed,
            tensorboard=tensorboard,
            on_step=display.show_progress,
        )
    _print_summary(result)
    return 0 if result.status == "finished" else 1


class _ProgressDisplay:
    """Shows a progress bar if stderr is a terminal, and otherwise logs every 10% of the steps."""

    def __init__(self) -> None:
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=error_output,
            refresh_per_second=4,
            disable=not error_output.is_terminal,
        )
        self._task_id = self._bar.add_task("")
        self._is_started = False
        self._logged_decile, self._logged_text = 0, ""

    def show_progress(self, progress: TrainingProgress) -> None:
        latest, completed, total = progress.latest, progress.steps_done, progress.steps
        if not self._is_started:
            self._is_started = True
            suffix = f", resumed after epoch {latest.epoch}" if latest else ""
            error_output.print(progress.title + suffix)
            self._bar.start()
        text = ""
        if latest:
            metrics = f"loss {latest.train_loss:.3f}, test {latest.test_accuracy:.1f}%"
            text = f"after epoch {latest.epoch}: {metrics}"
        self._bar.update(self._task_id, completed=completed, total=total, description=text)
        decile = 10 * completed // total
        if self._bar.disable and self._logged_decile < decile < 10 and self._logged_text != text:
            self._logged_decile, self._logged_text = decile, text
            error_output.print(f"{10 * decile:3}% {text}")

    def close(self) -> None:
        if self._is_started and not self._bar.disable:
            self._bar.stop()


def _print_summary(result: Result) -> None:
    if result.status == "diverged":
        error_output.print(f"Diverged: {result.hint}", style="red")
    else:
        accuracy = f"{result.test_accuracy:.2f}% after epoch {result.epochs}"
        output.print(f"Test accuracy  {accuracy}", style="bold")
        if result.gradient_evaluations < _SHORT_RUN_GRADIENT_EVALUATIONS:
            warning = "The run was very short. Increase --epochs, or decrease --batch-size."
            error_output.print(warning, style="yellow")
    if result.chosen:
        flags = " ".join(f"{format_flag(name)} {value:g}" for name, value in result.chosen.items())
        output.print(f"Auto-tuned     {flags}")
    if result.best_epoch is not None:
        output.print(
            f"Best epoch     {result.best_epoch}: validation "
            f"{result.best_validation_accuracy:.2f}%, test {result.best_epoch_test_accuracy:.2f}%"
        )
    output.print(
        f"Training       {result.train_seconds:.1f} s, "
        f"{result.gradient_evaluations:,} gradient evaluations\n"
        f"Run directory  {result.folder}\n"
        f"Curves         {result.folder / CURVES_FILENAME}"
    )
