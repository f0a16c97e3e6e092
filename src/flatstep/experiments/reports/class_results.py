"""Per-class accuracy and the confusion matrix of one row of a report."""

from collections import Counter
from typing import NamedTuple

from flatstep.experiments.reports.groups import RunGroup
from flatstep.experiments.sweeps.spec import format_values

_MAX_MATRIX_CLASS_COUNT = 30
_LISTED_ERROR_COUNT = 3
LEGEND = (
    "Predictions of the last epoch on the test set, summed over the seeds. Rows are true classes, "
    "and columns are predicted classes."
)


class ClassTable(NamedTuple):
    """A table with one row per class, and the index of its first column of the matrix, if any."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    matrix_start: int | None


def build_class_table(group: RunGroup) -> ClassTable | None:
    """Return the table of `group`, or None if its runs have no confusion.json.

    With many classes, each row lists its most frequent errors instead of a row of the matrix.
    """
    confusions = [c for run in group.finished_runs if (c := run.directory.read_confusion())]
    if not confusions:
        return None
    classes = confusions[0].classes
    counts: list[Counter[int]] = [Counter() for _ in classes]
    for confusion in confusions:
        for true, predicted, count in confusion.counts if confusion.classes == classes else ():
            counts[true][predicted] += count
    labels = classes + ["(no class)"] * any(len(classes) in row for row in counts)
    has_matrix, rows = len(classes) <= _MAX_MATRIX_CLASS_COUNT, []
    for index, (name, row) in enumerate(zip(classes, counts, strict=True)):
        accuracy = f"{100 * row[index] / row.total():.1f}" if row else "–"
        if has_matrix:
            cells = [str(row[column]) for column in range(len(labels))]
        else:
            errors = [f"{labels[k]} ({count})" for k, count in row.most_common() if k != index]
            cells = [", ".join(errors[:_LISTED_ERROR_COUNT])]
        rows.append([name, accuracy, str(row.total()), *cells])
    headers = ["class", "accuracy %", "examples"]
    title = ", ".join(filter(None, [group.name, format_values(group.label_settings)]))
    columns = labels if has_matrix else ["most often predicted instead"]
    return ClassTable(title, headers + columns, rows, len(headers) if has_matrix else None)
