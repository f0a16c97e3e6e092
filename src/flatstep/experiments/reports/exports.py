"""Export of the results table as Markdown, LaTeX and CSV, with user-provided strings escaped."""

import csv
import io
import re
from collections.abc import Callable

from flatstep.experiments.reports import class_results, table
from flatstep.experiments.reports.groups import RunGroup
from flatstep.experiments.reports.table import HEADERS, LEGEND, Row, SampleStatistics
from flatstep.experiments.text import escape_spreadsheet_cell, sanitize_text

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # \\ would parse these as arguments
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "–": "--",
}


def format_markdown(rows: list[Row]) -> str:
    """Return one Markdown table per task."""
    blocks = []
    for task, task_rows in table.group_by_task(rows).items():
        body = _format_markdown_table(HEADERS, [row.format_cells() for row in task_rows])
        footnotes = map(_escape_markdown, table.format_footnotes(task_rows))
        blocks += [f"### {_escape_markdown(task)}", body, *footnotes]
    return "\n\n".join([*blocks, LEGEND]) + "\n"


def format_markdown_class_tables(groups: list[RunGroup]) -> str:
    """Return a section with the per-class results of each group that has them."""
    sections = []
    for group in groups:
        if result := class_results.build_class_table(group):
            title = _escape_markdown(f"{group.task}: {result.title}")
            sections.append(
                f"\n### {title}\n\n{_format_markdown_table(result.headers, result.rows)}\n"
            )
    return "".join(sections) + f"\n{class_results.LEGEND}\n" * bool(sections)


def _format_markdown_table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in lines)


def _escape_markdown(text: str) -> str:
    # The pattern also matches ":", "@" and "www.", which some renderers convert to links.
    return re.sub(r"([\\`*_\[\]<>|~&#!$@]|:(?! )|(?<=www)\.)", r"\\\1", sanitize_text(text))


def format_latex(rows: list[Row]) -> str:
    """Return a booktabs table with one section per task."""

    def escape_text(text: str) -> str:
        return sanitize_text(text).translate(str.maketrans(_LATEX_ESCAPES))

    def format_line(cells: list[str]) -> str:
        return " & ".join(map(escape_text, cells)) + r" \\"

    lines = [r"% Requires \usepackage{booktabs}.", r"\begin{tabular}{lrrrrrl}"]
    lines += [r"\toprule", format_line(HEADERS)]
    for task, task_rows in table.group_by_task(rows).items():
        title = rf"\multicolumn{{{len(HEADERS)}}}{{l}}{{\emph{{{escape_text(task)}}}}} \\"
        lines += [r"\midrule", title, *(format_line(row.format_cells()) for row in task_rows)]
    notes = [f"\n{escape_text(note)}" for note in [*table.format_footnotes(rows), LEGEND]]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", *notes]) + "\n"


def format_csv(rows: list[Row]) -> str:
    """Return a CSV table with separate columns for means and standard deviations."""

    def flatten_row(row: Row) -> dict[str, object]:
        record: dict[str, object] = {}
        for name, value in (vars(row) | {"notes": " ".join(row.notes)}).items():
            if isinstance(value, SampleStatistics | None):
                record[name] = value and value.mean
                record[f"{name}_deviation"] = value and value.deviation
            else:
                record[name] = (
                    escape_spreadsheet_cell(sanitize_text(value))
                    if isinstance(value, str)
                    else value
                )
        return record

    records = list(map(flatten_row, rows))
    writer = csv.DictWriter(buffer := io.StringIO(), records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue()


FORMATTERS_BY_SUFFIX: dict[str, Callable[[list[Row]], str]] = {
    ".md": format_markdown,
    ".tex": format_latex,
    ".csv": format_csv,
}
