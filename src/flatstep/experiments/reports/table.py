"""The results table of a report, and its footnotes."""

import statistics
from dataclasses import dataclass

from flatstep.experiments.reports.groups import RunGroup
from flatstep.experiments.reports.sensitivity import get_boundary_warnings
from flatstep.experiments.sweeps.spec import format_values

HEADERS = ["method", "test %", "final test %", "seeds", "gradients", "seconds", "settings"]
LEGEND = (
    "Test accuracy at the selected epoch and at the final epoch, as mean ± sample standard "
    "deviation over the seeds. Validation data selects the settings and the epoch, unless noted."
)


@dataclass(frozen=True)
class SampleStatistics:
    """The mean and the sample standard deviation, which is None for a single value."""

    mean: float
    deviation: float | None

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.deviation is None else f" ± {self.deviation:.2f}")


@dataclass(frozen=True)
class Row:
    """One row of the table. The field names are the column names of the CSV export.

    Statistics are over the finished runs, and None if there are none.

    Attributes:
        task: The model and the dataset.
        name: The method, or its label in the sweep plan.
        settings: The settings that were tuned, or that distinguish this row from others.
        seeds: The number of finished runs.
        test_accuracy: The test accuracy in percent at the best epoch.
        last_test_accuracy: The test accuracy in percent at the last epoch.
        gradient_evaluations: The number of minibatch passes in a run.
        train_seconds: The training time of a run.
        notes: Caveats, such as diverged seeds.
    """

    task: str
    name: str
    settings: str
    seeds: int
    test_accuracy: SampleStatistics | None
    last_test_accuracy: SampleStatistics | None
    gradient_evaluations: SampleStatistics | None
    train_seconds: SampleStatistics | None
    notes: list[str]

    def format_cells(self) -> list[str]:
        """Return one string per column of `HEADERS`."""
        return [
            self.name + " *" * bool(self.notes),
            *(str(accuracy or "–") for accuracy in (self.test_accuracy, self.last_test_accuracy)),
            str(self.seeds),
            f"{self.gradient_evaluations.mean:,.0f}" if self.gradient_evaluations else "–",
            f"{self.train_seconds.mean:,.1f}" if self.train_seconds else "–",
            self.settings,
        ]


def build_row(group: RunGroup) -> Row:
    """Aggregate the finished runs of `group`."""
    runs, settings = group.finished_runs, format_values(group.label_settings)
    names = "test_accuracy", "last_test_accuracy", "gradient_evaluations", "train_seconds"
    metrics = {n: _compute_statistics([getattr(run.summary, n) for run in runs]) for n in names}
    return Row(group.task, group.name, settings, len(runs), **metrics, notes=_build_notes(group))


def group_by_task(rows: list[Row]) -> dict[str, list[Row]]:
    """Return the rows of each task, in order of first appearance."""
    tasks = dict.fromkeys(row.task for row in rows)
    return {task: [row for row in rows if row.task == task] for task in tasks}


def format_footnotes(rows: list[Row]) -> list[str]:
    """Return one footnote per row that has notes."""
    return [f"* {row.name}: {' '.join(row.notes)}" for row in rows if row.notes]


def _compute_statistics(values: list[float]) -> SampleStatistics | None:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return SampleStatistics(statistics.fmean(values), deviation) if values else None


def _build_notes(group: RunGroup) -> list[str]:
    notes = []
    if manifest := group.manifest:
        spec, ended_count = manifest.entry, manifest.ended_trial_count
        if spec.selection_split == "test":
            notes.append("Selected on test accuracy, as in the paper, so the result is optimistic.")
        if not manifest.is_tuning_complete:
            notes.append(f"Unfinished: {ended_count} of {spec.trial_count} trials have ended.")
        elif not manifest.winner:
            notes.append("No trial finished.")
        elif len(group.runs) < len(spec.seeds):
            notes.append(f"Unfinished: {len(group.runs)} of {len(spec.seeds)} seeds have started.")
        if warnings := get_boundary_warnings(manifest):
            notes.append(f"The best trial is at the search boundary: {'; '.join(warnings)}.")
    for seed, summary, directory in group.runs:
        if summary.status != "finished":
            status = "diverged" if summary.status == "diverged" else "is unfinished"
            notes.append(f"Seed {seed} {status} after {summary.epochs} epochs, and is excluded.")
        elif skipped_count := sum(row.skipped_steps for row in directory.read_history()):
            notes.append(f"Seed {seed} skipped {skipped_count} steps.")
    if not manifest and any(run.summary.validation_accuracy is None for run in group.finished_runs):
        notes.append("There is no validation split, so the last epoch is the selected epoch.")
    return notes
