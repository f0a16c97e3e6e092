"""`flatstep.probe`, which measures runs and writes probe.json and probe.png."""

import math
import os
from collections.abc import Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flatstep.diagnostics import Estimate
from flatstep.experiments.data.builder import DatasetBuilder
from flatstep.experiments.probing.figure import plot_probes
from flatstep.experiments.probing.measurements import Probe, ProbeTarget
from flatstep.experiments.probing.options import ProbeOptions
from flatstep.experiments.runtime import select_device
from flatstep.experiments.serialization import write_json
from flatstep.experiments.training.stored_run import StoredRun

FORMAT_VERSION = 1
DATA_FILENAME, FIGURE_FILENAME = "probe.json", "probe.png"
_DEFAULT_OPTIONS = ProbeOptions()


def probe(
    runs: Sequence[str | Path],
    out: str | Path = "probe",
    options: ProbeOptions = _DEFAULT_OPTIONS,
    *,
    data: str | Path | None = None,
    model: str | None = None,
    device: str | None = None,
) -> list[Probe]:
    """Measure the sharpness and curvature of finished runs, as ``flatstep probe`` does.

    Args:
        runs: The run directories. A method's directory in a sweep selects its best trial.
        out: The output directory for probe.json and probe.png.
        options: The sample size, radius and step count.
        data: The current path of the runs' dataset, if it has moved.
        model: The ``module:factory`` of your own model, as in `load_model`.
        device: A torch device. The default is the available accelerator, otherwise the CPU.

    Returns:
        The measurements of each run, in the order of `runs`.

    Raises:
        InputError: If a run has not finished, or its data or architecture has changed.
    """
    paths = [Path(run).expanduser() for run in runs]
    builder, torch_device = DatasetBuilder(), select_device(device)
    targets = [ProbeTarget(StoredRun(path, model), data, builder, torch_device) for path in paths]
    (directory := Path(out).expanduser()).mkdir(parents=True, exist_ok=True)
    common_parent = os.path.commonpath([path.resolve().parent for path in paths])
    names = [str(path.resolve().relative_to(common_parent)) for path in paths]
    probes = [
        target.measure_run(name, options) for target, name in zip(targets, names, strict=True)
    ]
    content = {"options": _convert_to_json(options), "runs": _convert_to_json(probes)}
    write_json(directory / DATA_FILENAME, content, FORMAT_VERSION)
    plot_probes(probes, directory / FIGURE_FILENAME)
    return probes


def _convert_to_json(value: Any) -> Any:
    """Convert `value` recursively to JSON types. Non-finite floats become None."""
    if isinstance(value, Estimate):
        return {"value": float(value), "error": value.error}
    if is_dataclass(value) or hasattr(value, "_asdict"):
        fields = vars(value) if is_dataclass(value) else value._asdict()
        return {name: _convert_to_json(item) for name, item in fields.items()}
    if isinstance(value, list | np.ndarray):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
