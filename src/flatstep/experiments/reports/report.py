"""`flatstep.report`, which writes the comparison of runs and sweeps."""

__lazy_modules__ = ["flatstep.experiments.reports.page"]

from collections.abc import Sequence
from pathlib import Path

from flatstep.errors import InputError
from flatstep.experiments.reports.exports import FORMATTERS_BY_SUFFIX, format_markdown_class_tables
from flatstep.experiments.reports.groups import find_groups
from flatstep.experiments.reports.page import render_page
from flatstep.experiments.reports.table import Row, build_row
from flatstep.experiments.serialization import write_bytes
from flatstep.experiments.training.run_directory import validate_csv_output_path

REPORT_FILENAME = "report.html"
Paths = str | Path | Sequence[str | Path]


def report(folders: Paths, out: Paths = REPORT_FILENAME) -> list[Row]:
    """Compare finished or unfinished runs and sweeps, as ``flatstep report`` does.

    Args:
        folders: The directories to search recursively for runs and sweeps.
        out: The output files, each with the suffix .html, .md, .tex or .csv.

    Returns:
        The rows of the table: one per swept method, and one per group of standalone runs that
        differ only in their seed.

    Raises:
        InputError: If a directory has no results, a stored file is corrupt, or `out` is invalid.
    """
    output_paths, suffixes = _expand_paths(out), (".html", *FORMATTERS_BY_SUFFIX)
    for path in output_paths:
        if path.suffix.lower() not in suffixes:
            raise InputError(f"--out must end in one of {', '.join(suffixes)}, not {path}.")
        validate_csv_output_path(path)
    if not (groups := find_groups(_expand_paths(folders))):
        raise InputError("Specify at least one directory of runs or sweeps.")
    rows = list(map(build_row, groups))
    for path in output_paths:
        formatter = FORMATTERS_BY_SUFFIX.get(suffix := path.suffix.lower())
        text = formatter(rows) if formatter else render_page(groups)
        if suffix == ".md":
            text += format_markdown_class_tables(groups)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.
        write_bytes(path, text.encode("utf-8-sig" if suffix == ".csv" else "utf-8"))
    return rows


def _expand_paths(paths: Paths) -> list[Path]:
    return [Path(p).expanduser() for p in ([paths] if isinstance(paths, str | Path) else paths)]
