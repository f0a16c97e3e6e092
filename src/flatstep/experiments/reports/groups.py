"""Discovery of runs and sweeps, and grouping of runs that differ only in their seed."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from flatstep.errors import InputError
from flatstep.experiments.config import Settings
from flatstep.experiments.registry import METHODS
from flatstep.experiments.sweeps.manifest import MANIFEST_FILENAME, SweepManifest, read_manifest
from flatstep.experiments.sweeps.spec import RUN_NAME_PATTERN, format_values
from flatstep.experiments.training import run_directory
from flatstep.experiments.training.results import RunSummary, summarize_run
from flatstep.experiments.training.run_directory import METADATA_FILENAME, RunDirectory

# These are shown elsewhere in a report, or do not affect the result.
_SETTINGS_EXCLUDED_FROM_LABELS = {"data", "model", "method", "seed", "measure_every", "recipe"}
# Other programs also write a run.json, so a run directory must contain one of these too.
_RUN_MARKER_FILENAMES = {
    run_directory.LOCK_FILENAME,
    run_directory.HISTORY_FILENAME,
    run_directory.RESULT_FILENAME,
}


class SeedResult(NamedTuple):
    """The run of one seed. Its directory does not exist if it ran on another machine."""

    seed: int
    summary: RunSummary
    directory: RunDirectory


@dataclass(frozen=True)
class RunGroup:
    """The runs that one row of a report aggregates.

    Attributes:
        task: The title of the row's table, which names the model and the dataset.
        manifest: The sweep that selected `settings`, or None for standalone runs.
        label_settings: The settings that were tuned, or that distinguish this row from others.
    """

    name: str
    task: str
    data_checksum: str
    settings: Settings
    runs: list[SeedResult]
    manifest: SweepManifest | None = None
    label_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def finished_runs(self) -> list[SeedResult]:
        """The runs whose status is "finished"."""
        return [run for run in self.runs if run.summary.status == "finished"]


def find_groups(directories: Sequence[Path]) -> list[RunGroup]:
    """Return the groups under `directories`, ordered by task. Raise InputError if one has none."""
    paths: dict[Path, Path] = {}
    for directory in directories:
        if not (found := list(_find_result_directories(directory))):
            problem = "contains no run and no sweep" if directory.is_dir() else "is not a directory"
            raise InputError(f"{directory} {problem}.")
        paths |= {path.resolve(): path for path in found}
    sweeps = [(path, group) for path in paths.values() for group in _load_sweep_groups(path)]
    name_counts = Counter((group.task, group.name) for _, group in sweeps)
    groups = [
        replace(g, name=f"{g.name} ({path.parent})") if name_counts[g.task, g.name] > 1 else g
        for path, g in sweeps
    ]
    groups += _load_run_groups(
        [path for path in paths.values() if (path / METADATA_FILENAME).exists()]
    )
    tasks: dict[tuple[str, str], list[RunGroup]] = defaultdict(list)
    for group in groups:
        tasks[group.task, group.data_checksum].append(group)
    title_counts = Counter(title for title, _ in tasks)
    return [
        replace(
            group,
            task=f"{title}, data {checksum[:8]}" if title_counts[title] > 1 else title,
            label_settings=_select_label_settings(group, members),
        )
        for (title, checksum), members in tasks.items()
        for group in members
    ]


def _find_result_directories(root: Path) -> Iterator[Path]:
    """Yield the directories that contain a sweep manifest or a standalone run."""
    visited = set()
    for directory, children, files in os.walk(root, followlinks=True):
        path = Path(directory)
        if path.resolve() in visited:
            children.clear()
            continue
        visited.add(path.resolve())
        children.sort()
        if MANIFEST_FILENAME in files:
            children[:] = [name for name in children if not RUN_NAME_PATTERN.search(name)]
            yield path
        elif METADATA_FILENAME in files and _RUN_MARKER_FILENAMES & set(files):
            yield path


def _load_sweep_groups(directory: Path) -> Iterator[RunGroup]:
    """Yield one group for the current manifest in `directory`, and one per archived manifest."""
    if not (directory / MANIFEST_FILENAME).exists():
        return
    current = read_manifest(directory / MANIFEST_FILENAME)
    for index, manifest in enumerate([current, *current.load_previous(directory)]):
        spec = manifest.entry
        best_trial = manifest.winner or next(iter(manifest.trials * (spec.trial_count == 1)), None)
        trials = [best_trial, *manifest.reruns] if best_trial else []
        runs = [SeedResult(t.seed, t.summary, RunDirectory(directory / t.run)) for t in trials]
        settings = spec.build_settings(best_trial.values if best_trial else spec.midpoint, 0)
        task = _format_task(Settings.stored(spec.fixed_settings), manifest.model)
        name = f"{spec.name}, earlier search {index}" if index else spec.name
        yield RunGroup(name, task, manifest.data, settings.with_defaults(), runs, manifest)


def _load_run_groups(paths: list[Path]) -> list[RunGroup]:
    groups: dict[tuple[object, ...], RunGroup] = {}
    for directory in map(RunDirectory, paths):
        metadata, result = directory.read_metadata(), directory.read_result()
        settings = Settings.stored(metadata["settings"]).with_defaults()
        checksum = metadata["data"]["sha256"]
        history = result.history if result else directory.read_history()
        summary = summarize_run(history, result.status if result else "unfinished")
        shared_settings = replace(settings, seed=0, data="", measure_every=None, recipe=None)
        group = RunGroup(
            settings.method, _format_task(settings, settings.model), checksum, settings, []
        )
        model_digests = metadata["architecture"], metadata.get("definition")
        runs = groups.setdefault((shared_settings, checksum, model_digests), group).runs
        # Of several copies of one seed's run, retain the one with the most epochs.
        runs.append(SeedResult(settings.seed, summary, directory))
        copies = [run for run in runs if run.seed == settings.seed]
        runs[:] = [run for run in runs if run.seed != settings.seed]
        runs.append(max(copies, key=lambda run: run.summary.epochs))
    # Groups that differ only in their model's digests are labeled with a run directory.
    counts = Counter(key[:2] for key in groups)
    return [
        replace(g, name=f"{g.name} ({g.runs[0].directory.path.name})") if counts[key[:2]] > 1 else g
        for key, g in groups.items()
    ]


def _select_label_settings(group: RunGroup, task_groups: list[RunGroup]) -> dict[str, Any]:
    """Return the tuned settings, lr, rho, non-default method options and settings that vary."""
    values, defaults = vars(group.settings), METHODS[group.settings.method].defaults
    tuned = group.manifest.entry.axes if group.manifest else {}

    def is_informative(name: str) -> bool:
        if name in defaults:
            return name in ("lr", "rho") or values[name] != defaults[name]
        return len({vars(other.settings)[name] for other in task_groups} - {None}) > 1

    untuned = [name for name in values if name not in {*_SETTINGS_EXCLUDED_FROM_LABELS, *tuned}]
    names = [*(tuned if group.runs else ()), *filter(is_informative, untuned)]
    selected = {k: values[k] for k in names if values[k] is not None and values[k] is not False}
    if group.settings.auto:  # show the values that were selected for the first seed
        results = (run.directory.read_result() for run in group.finished_runs)
        selected |= {"auto": "on", **next((r.chosen for r in results if r and r.chosen), {})}
    return selected


def _format_task(settings: Settings, model: str | None) -> str:
    names = "examples", "label_noise", "image_size"
    variant = format_values({k: v for k, v in settings.changed().items() if k in names})
    return f"{model} on {settings.data_name}" + (f" ({variant})" if variant else "")
