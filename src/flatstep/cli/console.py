"""Console output. Strings are never interpreted as rich markup, and paths are never wrapped."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.measure import measure_renderables
from rich.table import Column, Table
from rich.text import Text

from flatstep.experiments.text import redact_passwords, sanitize_text

_MAX_UNBROKEN_WORD_LENGTH = 16


class _SanitizingConsole(Console):
    """Removes passwords and control characters, except line breaks, from all printed strings."""

    def render_str(self, text: str, **options: Any) -> Text:
        lines = map(sanitize_text, redact_passwords(text).split("\n"))
        return super().render_str("\n".join(lines), **options)


output, error_output = (
    _SanitizingConsole(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    for stderr in (False, True)
)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Print a table to stdout, fitted to the terminal width."""
    cells = [list(map(_convert_to_text, row)) for row in [headers, *rows]]
    widths = _compute_column_widths(list(zip(*cells, strict=True)))
    table = Table(
        *(Column(h, overflow="fold", width=w) for h, w in zip(cells[0], widths, strict=True)),
        width=_compute_table_width(widths),
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
        show_edge=False,
    )
    for row in cells[1:]:
        table.add_row(*row)
    output.print(table, soft_wrap=False, crop=False)


def _compute_column_widths(columns: Sequence[Sequence[Text]]) -> list[int]:
    """Shrink the widest columns first. Unlike rich, overflow instead of truncating a number."""
    sizes = [measure_renderables(output, output.options, column) for column in columns]
    widths = [size.maximum for size in sizes]
    min_widths = [
        # A mean stays on one line with its deviation.
        max(min(size.minimum, _MAX_UNBROKEN_WORD_LENGTH), *(len(c) * ("±" in c) for c in column))
        for size, column in zip(sizes, columns, strict=True)
    ]
    while _compute_table_width(widths) > output.width:
        if not (shrinkable := [i for i, width in enumerate(widths) if width > min_widths[i]]):
            break
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return widths


def _compute_table_width(widths: list[int]) -> int:
    """Return the total width, with one space after each column and one divider between two."""
    return sum(widths) + 2 * len(widths) - 1


def _convert_to_text(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(sanitize_text(cell))


class ConsoleLogHandler(logging.Handler):
    """Prints log records to stderr, above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        error_output.print(record.getMessage(), style=style)
