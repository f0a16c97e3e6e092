"""The search space of one method in a sweep, and the names and digests derived from it."""

import hashlib
import itertools
import math
import re
from functools import cached_property
from typing import Any

import msgspec

from flatstep.experiments.config import Settings
from flatstep.experiments.training.results import SelectionSplit

RUN_NAME_PATTERN = re.compile(r"seed-\d+-[0-9a-f]{8}$")

AxisValues = dict[str, Any]
"""A point in a search space: one value per axis, by setting name."""


class Range(msgspec.Struct, frozen=True):
    """The interval from `low` to `high`, on a log scale if `log` is true."""

    low: int | float
    high: int | float
    log: bool

    @property
    def midpoint(self) -> float:
        """The center of the interval, rounded if the bounds are integers."""
        value = self.denormalize_value(0.5)
        return round(value) if isinstance(self.low, int) else value

    def normalize_value(self, value: float) -> float:
        """Map `value` from [low, high] to [0, 1]."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def denormalize_value(self, fraction: float) -> float:
        """Map `fraction` from [0, 1] to [low, high]."""
        if self.log:
            return float(self.low * (self.high / self.low) ** fraction)
        return self.low + fraction * (self.high - self.low)


Axis = list[Any] | Range


class SweepSpec(msgspec.Struct, frozen=True, dict=True):
    """One method of a sweep: it is tuned on the first seed, and rerun on the other seeds.

    Attributes:
        name: The label in reports.
        fixed_settings: The settings that have a single value.
        axes: The list or range of each tuned setting.
        trial_count: The number of grid points, or of samples if an axis is a range.
        prune: Whether to stop trials early by successive halving.
    """

    name: str
    fixed_settings: dict[str, Any] = msgspec.field(name="fixed")
    axes: dict[str, Axis]
    seeds: list[int]
    trial_count: int = msgspec.field(name="trials")
    prune: bool = False
    selection_split: SelectionSplit = msgspec.field(default="validation", name="select")

    @cached_property
    def grid_points(self) -> list[AxisValues] | None:
        """The Cartesian product of the axes, or None if an axis is a range."""
        lists = [axis for axis in self.axes.values() if isinstance(axis, list)]
        if len(lists) < len(self.axes):
            return None
        return [dict(zip(self.axes, point, strict=True)) for point in itertools.product(*lists)]

    @property
    def midpoint(self) -> AxisValues:
        """The center of the search space."""
        return {
            name: axis[len(axis) // 2] if isinstance(axis, list) else axis.midpoint
            for name, axis in self.axes.items()
        }

    @property
    def directory_name(self) -> str:
        """`name` if it is a portable file name, otherwise its slug with a digest."""
        slug = _create_slug(self.name.replace(".", "-"))
        if slug and slug == self.name:
            return slug
        return f"{slug}-{compute_digest(self.name)}".lstrip("-")

    def build_settings(self, values: AxisValues, seed: int) -> Settings:
        """Return the settings of the run at `values` and `seed`."""
        return Settings(**self.fixed_settings | values, seed=seed)

    def get_run_name(self, values: AxisValues, seed: int) -> str:
        """Return a directory name that depends only on the settings, so sweeps can share runs."""
        settings = self.build_settings(values, seed).with_defaults().get_identity() | {"data": None}
        prefix = {name: settings[name] for name in ("lr", "rho", "h1", "l0") if name in settings}
        digest = compute_digest(sorted(settings.items()))
        return f"{_create_slug(format_values(prefix | {'seed': seed}))}-{digest}"

    def compute_archive_digest(self) -> str:
        """Return the digest for an archived manifest's name. The hashed text must not change."""
        axes = ", ".join(
            f"{name!a}: {axis!a}"
            if isinstance(axis, list)
            else f"{name!a}: Range(low={axis.low}, high={axis.high}, log={axis.log})"
            for name, axis in self.axes.items()
        )
        return _hash_text(
            f"Entry(name={self.name!a}, fixed={self.fixed_settings!a}, axes={{{axes}}}, "
            f"seeds={self.seeds}, trials={self.trial_count}, prune={self.prune}, "
            f"select={self.selection_split!a})"
        )


def format_values(values: AxisValues) -> str:
    """Format `values` as, for example, ``lr 0.1, rho 0.05``."""
    return ", ".join(f"{name} {format_value(value)}" for name, value in values.items())


def format_value(value: object) -> str:
    """Format `value`, with four significant digits if it is a float."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def compute_digest(content: object) -> str:
    """Return 8 hex digits of the SHA-256 of ``ascii(content)``, for built-in types only."""
    return _hash_text(ascii(content))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _create_slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:80].strip("-.")
