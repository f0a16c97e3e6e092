"""``flatstep report``."""

__lazy_modules__ = ["flatstep.experiments.reports"]

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from flatstep.cli.console import output, print_table
from flatstep.experiments.reports import report as reporting
from flatstep.experiments.reports import table


def report(
    *directories: Path,
    out: Annotated[tuple[Path, ...], Parameter(consume_multiple=True)] = (Path("report.html"),),
) -> int:
    """Compare finished or unfinished runs and sweeps in a table and an HTML page.

    Args:
        directories: The directories to search recursively for runs and sweeps.
        out: The output files, each with the suffix .html, .md, .tex or .csv.
    """
    print_report(directories, out)
    return 0


def print_report(directories: Sequence[Path], out: Sequence[Path]) -> None:
    """Write the report files `out`, and print the tables."""
    for task, rows in table.group_by_task(reporting.report(directories, out)).items():
        output.print(task, style="bold")
        print_table(table.HEADERS, (row.format_cells() for row in rows))
        for note in table.format_footnotes(rows):
            output.print(note, style="yellow")
    output.print(table.LEGEND, style="dim", soft_wrap=False)
    for path in out:
        output.print(f"Report  {path}")
