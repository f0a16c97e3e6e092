"""``flatstep probe``."""

__lazy_modules__ = [
    "flatstep.experiments.probing",
    "flatstep.experiments.probing.measurements",
    "flatstep.experiments.training.train",
]

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from flatstep.cli.console import error_output, output, print_table
from flatstep.errors import InputError
from flatstep.experiments.config import Settings, format_flag
from flatstep.experiments.probing import probe as probing
from flatstep.experiments.probing.measurements import Probe
from flatstep.experiments.probing.options import ProbeOptions
from flatstep.experiments.training.train import train

_DEFAULT_SETTINGS, _DEFAULT_OPTIONS = Settings(), ProbeOptions()
_LEGEND = (
    "Lower eigenvalues and sharpness indicate a flatter minimum. A fitted curvature bound is "
    "informative only if its slack is below that of a constant bound. Do not use its constants as "
    "training settings."
)


def probe(
    *runs: Path,
    out: Path = Path("probe"),
    options: Annotated[ProbeOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
    device: str | None = None,
    settings: Annotated[Settings, Parameter(name="*", group="New run")] = _DEFAULT_SETTINGS,
) -> int:
    """Measure the sharpness of finished runs, and fit CS-SAM's constants to their curvature.

    Args:
        runs: The directories of finished runs. If there are none, a new run is trained with the
            options of flatstep train. A run of your own model requires its --model.
        out: The output directory for probe.png and probe.json.
        device: A torch device, such as cpu or cuda:1. The default is the available accelerator,
            otherwise the CPU.
    """
    changed = settings.changed()
    if runs and (unused := changed.keys() - {"data", "model"}):
        raise InputError(f"{format_flag(min(unused))} applies only to a new run, not to {runs[0]}.")
    if not runs:
        runs = (train(settings, device=device).folder,)
        error_output.print(f"Trained {runs[0]}", style="dim")
    probes = probing.probe(
        runs, out, options, data=changed.get("data"), model=settings.model, device=device
    )
    columns = [_format_column(result, options.radius) for result in probes]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table(["", *(result.name for result in probes)], rows)
    output.print(_LEGEND, style="dim", soft_wrap=False)
    output.print(f"Figure  {out / probing.FIGURE_FILENAME}\nData    {out / probing.DATA_FILENAME}")
    return 0


def _format_column(result: Probe, radius: float) -> dict[str, str]:
    grad, loss = result.by_gradient, result.by_loss
    estimates = {
        "top eigenvalue": result.top_eigenvalue,
        "trace": result.trace,
        f"average sharpness, radius {radius:g}": result.average_sharpness,
    }
    return {
        "test accuracy": f"{result.test_accuracy:.2f}%",
        "training loss": f"{result.loss:.3g}",
        **{label: f"{value:.3g} ± {value.error:.2g}" for label, value in estimates.items()},
        f"worst sharpness, radius {radius:g}": f"{result.worst_sharpness:.3g}",
        "L0, L1 (slack)": f"{grad.scale.l0:.3g}, {grad.scale.l1:.3g} ({grad.slack:.2f})",
        "H0, H1 (slack)": f"{loss.scale.h0:.3g}, {loss.scale.h1:.3g} ({loss.slack:.2f})",
        "slack of a constant": f"{loss.constant_slack:.2f}",
    }
