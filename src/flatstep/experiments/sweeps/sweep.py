"""`flatstep.sweep`, and the runtime estimate of ``--dry-run``."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import optuna

from flatstep.experiments.config import Settings
from flatstep.experiments.sweeps import pruning
from flatstep.experiments.sweeps.manifest import MANIFEST_FILENAME, SweepManifest, read_manifest
from flatstep.experiments.sweeps.parsing import parse_plan, read_plan_file
from flatstep.experiments.sweeps.resources import MAX_INTERLEAVED_RUNS, Resources, WorkerSlot
from flatstep.experiments.sweeps.scheduler import Scheduler
from flatstep.experiments.sweeps.spec import AxisValues, SweepSpec
from flatstep.experiments.sweeps.storage import STORAGE_LOCK_NAME, open_storage, parse_storage_url
from flatstep.experiments.sweeps.study_manager import StudyManager
from flatstep.experiments.sweeps.worker import Worker, shutdown_workers, start_workers
from flatstep.experiments.training.run_directory import RESULT_FILENAME, validate_output_directory

# The settings that determine whether a run can be built, and those that determine its speed.
_STRUCTURAL_SETTINGS = ("model", "image_size", "augment", "perturb", "batch_size", "accumulate")
_TIMING_SETTINGS = (*_STRUCTURAL_SETTINGS, "every", "aim", "precision", "base", "k", "noise")
_logger = logging.getLogger(__name__)


class RuntimeEstimate(NamedTuple):
    """The size and the estimated wall-clock time of a sweep."""

    run_count: int
    worker_count: int
    seconds: float


def sweep(
    plan: str | Path | Mapping[str, Any],
    out: str | Path = "sweep",
    *,
    storage: str | None = None,
    workers: int | None = None,
    device: str | None = None,
    interleave: int | None = None,
) -> list[SweepManifest]:
    """Tune and compare methods, as ``flatstep sweep`` does. Repeating the call resumes the sweep.

    This function starts processes, so call it under ``if __name__ == "__main__":``.

    Args:
        plan: The path of a TOML file, or a dictionary with the same content.
        out: The sweep directory.
        storage: A PostgreSQL URL, to share the sweep with other machines.
        workers: The number of worker processes. The default is one per accelerator or CPU core.
        device: A torch device. The default is all available accelerators, otherwise the CPU.
        interleave: The number of runs that each worker interleaves. With ``capture`` on CUDA, the
            default follows from measured throughput and free memory; otherwise it is 1.

    Returns:
        One manifest per method, with its `trials`, its best trial (`winner`) and the `reruns`
        of that trial on the other seeds.

    Raises:
        InputError: If the plan is invalid, `out` contains a different sweep, or a run raises an
            exception. In the last case, all other runs complete first.
    """
    content = plan if isinstance(plan, Mapping) else read_plan_file(Path(plan).expanduser())
    return run_sweep(
        parse_plan(content), Path(out).expanduser(), Resources(storage, workers, device, interleave)
    )


def run_sweep(specs: list[SweepSpec], out: Path, resources: Resources) -> list[SweepManifest]:
    """Run or resume the sweep of `specs` in `out`, and return one manifest per spec."""
    with _open_workers(specs, out, resources) as (slots, manifests), _suppress_optuna_logs():
        _logger.info("%d runs, %d at a time, in %s", _count_runs(specs), len(slots), out)
        with open_storage(resources.storage, out) as (storage, locks):
            with locks.acquire_lock(STORAGE_LOCK_NAME):
                is_local = not resources.storage
                managers = [StudyManager(m, out, storage, is_local=is_local) for m in manifests]
                for manifest, manager in zip(manifests, managers, strict=True):
                    manifest.archive_previous(manager.directory)
                    manager.save_manifest()
            Scheduler(managers, locks, slots).run_jobs()
    return [read_manifest(manager.directory / MANIFEST_FILENAME) for manager in managers]


def estimate_runtime(specs: list[SweepSpec], out: Path, resources: Resources) -> RuntimeEstimate:
    """Estimate the duration of `run_sweep`, without writing to `out`."""
    with _open_workers(specs, out, resources) as (slots, _):
        worker, slot = next(iter(slots.items()))

        @cache
        def estimate_epoch(settings: Settings) -> float:
            return float(worker.call_method("estimate_epoch_seconds", slot, settings))

        def estimate_run(spec: SweepSpec, values: AxisValues) -> float:
            relevant = {name: value for name, value in values.items() if name in _TIMING_SETTINGS}
            proxy = spec.build_settings(spec.midpoint | relevant, spec.seeds[0])
            epoch_count = spec.build_settings(values, 0).with_defaults().epochs or 0
            return estimate_epoch(replace(proxy, start=None)) * epoch_count

        seconds = 0.0
        for spec in specs:
            work_fraction = pruning.compute_work_fraction() if spec.prune else 1
            for point in spec.grid_points or [spec.midpoint] * spec.trial_count:
                directory = out / spec.directory_name / spec.get_run_name(point, spec.seeds[0])
                if not (directory / RESULT_FILENAME).exists():
                    seconds += work_fraction * estimate_run(spec, point)
            seconds += (len(spec.seeds) - 1) * estimate_run(spec, spec.midpoint)
        return RuntimeEstimate(_count_runs(specs), len(slots), seconds / len(slots))


@contextmanager
def _open_workers(
    specs: list[SweepSpec], out: Path, resources: Resources
) -> Iterator[tuple[dict[Worker, WorkerSlot], list[SweepManifest]]]:
    """Validate all `specs`, then yield the workers and one empty manifest per spec.

    The first worker loads every dataset before the others start, which fills the cache.
    """
    parse_storage_url(resources.storage)
    (first_worker,) = start_workers()
    worker_slots = {first_worker: WorkerSlot("cpu", 1)}
    try:
        manifests = [_create_empty_manifest(s, out, first_worker, resources.device) for s in specs]
        host = first_worker.call_method("detect_resources", resources.device)
        slots = host.allocate_slots(resources.workers, _count_runs(specs))
        limit = min(
            resources.interleave or MAX_INTERLEAVED_RUNS, math.ceil(_count_runs(specs) / len(slots))
        )
        run_count = (
            limit
            if resources.interleave
            else _select_run_count(specs, first_worker, slots[0], limit)
        )
        groups = [[first_worker]]
        if run_count > 1:
            shutdown_workers(groups.pop())
        groups += [start_workers(run_count) for _ in slots[len(groups) :]]
        # Jobs are assigned in this order, which fills all processes evenly.
        worker_slots = {
            worker: slot._replace(run_count=run_count)
            for workers in zip(*groups, strict=True)
            for worker, slot in zip(workers, slots, strict=True)
        }
        yield worker_slots, manifests
    finally:
        shutdown_workers(worker_slots)


def _select_run_count(specs: list[SweepSpec], worker: Worker, slot: WorkerSlot, limit: int) -> int:
    """Return the largest number of interleaved runs, up to `limit`, that fits every variant."""
    variants = [settings for spec in specs for settings in _list_variants(spec)]
    names = "data", "capture", *_STRUCTURAL_SETTINGS
    for settings in {tuple(vars(v)[name] for name in names): v for v in variants}.values():
        if limit > 1:
            limit = worker.call_method("select_run_count", slot._replace(run_count=limit), settings)
    return limit


def _list_variants(spec: SweepSpec) -> list[Settings]:
    """Return settings for each listed value of a structural setting, and for the midpoint."""
    changes = [
        {name: value}
        for name, axis in spec.axes.items()
        if name in _STRUCTURAL_SETTINGS and isinstance(axis, list)
        for value in axis
    ]
    return [spec.build_settings(spec.midpoint | c, spec.seeds[0]) for c in [*changes, {}]]


def _create_empty_manifest(
    spec: SweepSpec, out: Path, worker: Worker, device: str | None
) -> SweepManifest:
    """Verify that the runs of `spec` can be built, and that they are compatible with `out`."""
    variants = _list_variants(spec)
    validate_output_directory(out, variants[0].data)
    uses_validation = spec.trial_count > 1 and spec.selection_split == "validation"
    path = out / spec.directory_name / MANIFEST_FILENAME
    stored_checksum = read_manifest(path).data if path.exists() else None
    checksum, model, digests = worker.call_method(
        "validate_variants", variants, uses_validation, device, stored_checksum
    )
    model = "several models" if "model" in spec.axes else model
    manifest = SweepManifest(spec, checksum, model, digests, trials=[], reruns=[])
    return manifest.prepare_resume(out / spec.directory_name)


def _count_runs(specs: list[SweepSpec]) -> int:
    return sum(spec.trial_count + len(spec.seeds) - 1 for spec in specs)


@contextmanager
def _suppress_optuna_logs() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
