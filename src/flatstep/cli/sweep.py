"""``flatstep sweep``."""

__lazy_modules__ = ["flatstep.experiments.reports.report", "flatstep.experiments.sweeps.sweep"]

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from flatstep.cli.console import output
from flatstep.cli.options import create_options_class, get_passed_options
from flatstep.cli.report import print_report
from flatstep.errors import RunsFailedError
from flatstep.experiments.reports.report import REPORT_FILENAME
from flatstep.experiments.sweeps.parsing import parse_plan, read_plan_file
from flatstep.experiments.sweeps.resources import Resources
from flatstep.experiments.sweeps.spec import SweepSpec, format_values
from flatstep.experiments.sweeps.sweep import estimate_runtime, run_sweep

if TYPE_CHECKING:
    _TrainOptions = Any
else:
    # The values are unparsed strings, because each may also be a list or a range.
    _TrainOptions = create_options_class(
        lambda annotation: bool if annotation is bool else list[str]
    )

_DEFAULT_OPTIONS, _DEFAULT_RESOURCES = _TrainOptions(), Resources()
_TRAIN_OPTIONS_GROUP = "Options of train, each as a value, a list (0.1,0.3) or a range (0.01:1)"


def sweep(
    file: Path | None = None,
    /,
    *,
    out: Path = Path("sweep"),
    grid: Literal["paper"] | None = None,
    trials: int | None = None,
    repeats: int | None = None,
    prune: bool | None = None,
    dry_run: bool = False,
    resources: Annotated[Resources, Parameter(name="*")] = _DEFAULT_RESOURCES,
    options: Annotated[
        _TrainOptions, Parameter(name="*", group=_TRAIN_OPTIONS_GROUP)
    ] = _DEFAULT_OPTIONS,
) -> int:
    """Tune each method on one seed, and rerun its best settings on further seeds.

    Repeating the command resumes the sweep.

    Args:
        file: A TOML file with these options, or the name of an included config. Command-line
            flags override it.
        out: The sweep directory.
        grid: Use the CS-SAM paper's grid for each method. Other options override its axes.
        trials: The number of samples per method, if an option is a range (default 20).
        repeats: The number of seeds per method, including the tuning seed (default 3).
        prune: Stop trials early by successive halving, which saves about two thirds of the epochs.
        dry_run: List the runs and estimate their duration, without training them.
    """
    flags: dict[str, Any] = {"grid": grid, "trials": trials, "repeats": repeats, "prune": prune}
    for name, raw in get_passed_options(options).items():
        flags[name] = ",".join(raw) if isinstance(raw, list) and name != "data" else raw
        if name == "data" and raw and len(raw) == 1:  # a path may contain a comma
            flags[name] = raw[0]
    flags = {name: value for name, value in flags.items() if value is not None}
    specs = parse_plan(read_plan_file(file) if file else {}, flags)
    if dry_run:
        print_dry_run(specs, out, resources)
        return 0
    try:
        manifests = run_sweep(specs, out, resources)
    except RunsFailedError:
        print_report([out], [out / REPORT_FILENAME])
        raise
    print_report([out], [out / REPORT_FILENAME])
    return 0 if all(manifest.winner for manifest in manifests) else 1


def print_dry_run(specs: list[SweepSpec], out: Path, resources: Resources) -> None:
    """Print the runs of a sweep and its estimated duration."""
    run_count, worker_count, seconds = estimate_runtime(specs, out, resources)
    for spec in specs:
        tuning_seed, *rerun_seeds = spec.seeds
        output.print(f"{spec.name}, on seed {tuning_seed}", style="bold")
        for point in spec.grid_points or ():
            output.print(f"  {format_values(point) or 'fixed settings'}")
        if not spec.grid_points:
            output.print(f"  {spec.trial_count} samples of {', '.join(spec.axes)}")
        if rerun_seeds:
            output.print(f"  then the best trial on seeds {', '.join(map(str, rerun_seeds))}")
    duration = timedelta(seconds=round(seconds))
    output.print(f"{run_count} runs, {worker_count} at a time, in about {duration} (h:mm:ss).")
