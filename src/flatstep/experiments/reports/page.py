"""Rendering of a report as a self-contained HTML file."""

import base64
import io
import itertools
from typing import Any

import jinja2
import numpy as np

from flatstep.experiments.plotting import create_figure, escape_label, get_line_style
from flatstep.experiments.reports import class_results, table
from flatstep.experiments.reports.groups import RunGroup
from flatstep.experiments.reports.sensitivity import build_heat_maps
from flatstep.experiments.sweeps.manifest import SweepManifest
from flatstep.experiments.sweeps.spec import format_values
from flatstep.experiments.text import sanitize_text

# The color scale of a heat map covers this many percentage points below the best accuracy.
_COLOR_SCALE_RANGE = 5
_MAX_LABEL_LENGTH = 50


def render_page(groups: list[RunGroup]) -> str:
    """Return an HTML page with tables, curves and heat maps per task (model and dataset)."""
    tasks = []
    for name, members in itertools.groupby(groups, lambda group: group.task):
        rows = list(map(table.build_row, task_groups := list(members)))
        sweeps = [_build_sweep_context(g.name, g.manifest) for g in task_groups if g.manifest]
        curves = _plot_accuracy(task_groups)
        classes = list(filter(None, map(class_results.build_class_table, task_groups)))
        tasks.append(
            {"name": name, "rows": rows, "curves": curves, "sweeps": sweeps, "classes": classes}
        )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: sanitize_text(value) if isinstance(value, str) else value,
    )
    return environment.get_template("page.html").render(
        tasks=tasks, table=table, class_legend=class_results.LEGEND
    )


def _build_sweep_context(name: str, manifest: SweepManifest) -> dict[str, Any]:
    """Return the variables with which page.html renders the heat maps of one sweep."""
    heat_maps = build_heat_maps(manifest)
    cells = [cell for heat_map in heat_maps for _, row in heat_map.rows for cell in row if cell]
    best = max((cell.accuracy or 0 for cell in cells if cell.status == "finished"), default=0)
    return {
        "name": name,
        "split": manifest.entry.selection_split,
        "heat_maps": heat_maps,
        "get_color_intensity": lambda accuracy: max(0, 1 - (best - accuracy) / _COLOR_SCALE_RANGE),
    }


def _plot_accuracy(groups: list[RunGroup]) -> str | None:
    """Plot each group's mean, minimum and maximum test accuracy. Return base64-encoded SVG."""
    curves = [(group, data) for group in groups if (data := _load_histories(group)) is not None]
    if not curves:
        return None
    names = [group.name for group in groups]
    with create_figure([buffer := io.BytesIO()], columns=2) as axes:
        for index, (group, data) in enumerate(curves):
            suffix = f", {format_values(group.label_settings)}" * (names.count(group.name) > 1)
            label = escape_label((group.name + suffix)[:_MAX_LABEL_LENGTH])
            style, accuracy = get_line_style(index), data[..., 2]
            accuracy_range = accuracy.min(0), accuracy.max(0)
            for ax, cost in zip(axes, data.mean(0).T, strict=False):
                ax.plot(cost, accuracy.mean(0), label=label, marker="o" * (len(cost) < 3), **style)
                ax.fill_between(
                    cost, *accuracy_range, color=style["color"], alpha=0.15, linewidth=0
                )
        for ax, x_label in zip(axes, ("gradient evaluations", "seconds of training"), strict=True):
            ax.set(xlabel=x_label, ylabel="test accuracy (%)")
        axes[0].legend(loc="lower right")
    return base64.b64encode(buffer.getvalue()).decode()


def _load_histories(group: RunGroup) -> Any:
    """Return a (seed, epoch, 3) array: gradient evaluations, cumulative seconds, test accuracy."""
    runs = group.finished_runs or group.runs
    if not (histories := [history for run in runs if (history := run.directory.read_history())]):
        return None
    epoch_count = min(map(len, histories))
    rows = [[(r.gradient_evaluations, r.seconds, r.test_accuracy) for r in h] for h in histories]
    data = np.array([history[:epoch_count] for history in rows])
    data[..., 1] = data[..., 1].cumsum(1)
    return data
