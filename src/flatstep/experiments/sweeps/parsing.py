"""Parsing and validation of a sweep plan: a TOML file, a dictionary or command-line flags."""

import difflib
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from flatstep.errors import InputError
from flatstep.experiments.config import Settings, format_flag
from flatstep.experiments.registry import METHOD_OPTION_NAMES, METHODS
from flatstep.experiments.sweeps.axes import parse_setting
from flatstep.experiments.sweeps.paper_grids import PAPER_GRIDS
from flatstep.experiments.sweeps.spec import Range, SweepSpec

_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
_MAX_RUNS = 10_000
_DEFAULT_TRIALS, _DEFAULT_REPEATS = 20, 3
_SETTING_NAMES = [field.name for field in fields(Settings)]
_SWEEP_OPTIONS = ["grid", "trials", "repeats", "prune"]
_COMMAND_LINE_OPTIONS = ["out", "storage", "workers", "interleave", "device", "dry_run"]
# These cannot be tuned, because the sweep would select the easiest task.
_TASK_SETTINGS = ["data", "examples", "label_noise", "validation"]
_METHOD_SPECIFIC_SETTINGS = {*METHOD_OPTION_NAMES, "auto"}
# Settings whose values can conflict with each other, such as base="adamw" and momentum > 0.
_INTERDEPENDENT_SETTINGS = {
    "auto",
    "capture",
    "base",
    "momentum",
    "h0",
    "h1",
    "aim",
    "measure_every",
    "accumulate",
    "per_micro_batch",
}


def read_plan_file(path: Path) -> dict[str, Any]:
    """Read the TOML file `path`, or else the included config file of that name.

    Raises:
        InputError: If the file is missing, malformed or empty.
    """
    included = {file.stem: file for file in sorted(_CONFIG_DIRECTORY.glob("*.toml"))}
    if not path.is_file():
        path = included.get(str(path).removesuffix(".toml"), path)
    try:
        plan = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError as error:
        raise InputError(
            f"The file {str(path)!r} does not exist. To pass a list of values, use commas and no "
            f"spaces, as in --method sam,sgd. The included configs are {', '.join(included)}."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid UTF-8: {error}") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Example values: "sam", 0.1, [0.1, 0.3], true.'
        ) from error
    if not plan:
        raise InputError(f"{path} is empty.")
    return plan


def parse_plan(plan: Mapping[str, Any], flags: Mapping[str, Any] | None = None) -> list[SweepSpec]:
    """Return the search space of each method in `plan`.

    Args:
        plan: Shared options, and optionally one table per method under the key "methods".
            A table's options override the shared ones.
        flags: Command-line options, which override those in `plan`.

    Returns:
        One `SweepSpec` per method, in the order of `plan`.

    Raises:
        InputError: If an option or a combination is invalid. The message starts with its key.
    """
    tables = plan.get("methods", {})
    if not isinstance(tables, Mapping) or not all(isinstance(t, Mapping) for t in tables.values()):
        raise InputError('methods: use one table per method, such as [methods."SAM, cosine"].')
    shared = _parse_options({k: v for k, v in plan.items() if k != "methods"})
    overrides = _parse_options(flags or {})
    if tables and "method" in overrides:
        raise InputError("--method cannot be combined with a file that has [methods] tables.")
    tables_by_name = {name: _parse_options(t, f"methods.{name}.") for name, t in tables.items()}
    for name in tables_by_name.keys() & METHODS.keys():
        tables_by_name[name].setdefault("method", name)
    if not tables:
        methods = (shared | overrides).get("method", Settings.method)
        methods = methods if isinstance(methods, list) else [methods]
        tables_by_name = {method: {"method": method} for method in methods}
    overrides.pop("method", None)
    specs = []
    for name, table in tables_by_name.items():
        with _prefix_errors(f"methods.{name}" if tables else name):
            if not isinstance(method := (shared | table).get("method"), str):
                raise InputError(f"method must be exactly one of {', '.join(METHODS)}.")
            options = _filter_options(shared, method) | table | _filter_options(overrides, method)
            specs.append(_build_spec(name, options))
    for name in (shared | overrides).keys() & _METHOD_SPECIFIC_SETTINGS:
        if not any(_is_accepted(name, spec.fixed_settings["method"]) for spec in specs):
            raise InputError(f"{name}: none of the selected methods accepts this option.")
    if "trials" in shared | overrides and all(spec.grid_points for spec in specs):
        raise InputError("trials: this option applies only to ranges; a grid runs all its points.")
    return specs


@contextmanager
def _prefix_errors(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _parse_options(table: Mapping[str, Any], key_prefix: str = "") -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, raw in table.items():
        with _prefix_errors(key_prefix + key):
            if (name := key.replace("-", "_")) in options:
                raise InputError("this key is specified twice.")
            options[name] = _parse_option(name, raw)
    return options


def _parse_option(name: str, raw: Any) -> Any:
    if name in _COMMAND_LINE_OPTIONS:
        raise InputError(f"this option is machine-specific. Pass it as {format_flag(name)}.")
    if name == "grid" and raw != "paper":
        raise InputError(f'must be "paper", not {raw!r}. For a custom grid, use lr = [0.1, 0.3].')
    if name == "prune" and not isinstance(raw, bool):
        raise InputError(f"must be true or false, not {raw!r}.")
    if name in ("trials", "repeats") and (type(raw) is not int or not 1 <= raw <= _MAX_RUNS):
        raise InputError(f"must be an integer from 1 to {_MAX_RUNS:,}, not {raw!r}.")
    if name in _SWEEP_OPTIONS:
        return raw
    if name.replace("_", "-") in ("method", *METHODS) and isinstance(raw, Mapping):
        raise InputError("a method's table must be under methods, as in [methods.sam].")
    if name not in _SETTING_NAMES:
        keys = [*_SWEEP_OPTIONS, "methods", *_SETTING_NAMES]
        matches = difflib.get_close_matches(name.lower(), keys, 1)
        suggestion = f" Did you mean {matches[0]}?" if matches else ""
        raise InputError(f"unknown key.{suggestion} The keys are {', '.join(keys)}.")
    option = parse_setting(name, raw)
    if name in _TASK_SETTINGS and isinstance(option, list | Range):
        raise InputError("this setting defines the task. Use one value per [methods] table.")
    if name == "seed" and isinstance(option, Range):
        raise InputError("must be an integer or a list, not a range.")
    return option


def _is_accepted(name: str, method: str) -> bool:
    if name == "auto":
        return method == "cssam-loss"
    return name not in METHOD_OPTION_NAMES or name in METHODS[method].defaults


def _filter_options(options: dict[str, Any], method: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if _is_accepted(name, method)}


def _build_spec(name: str, options: dict[str, Any]) -> SweepSpec:
    if options.pop("grid", None):
        if options["method"] not in PAPER_GRIDS:
            raise InputError(f"the paper has a grid only for {', '.join(PAPER_GRIDS)}.")
        options = _parse_options(PAPER_GRIDS[options["method"]]) | options
    seeds = _resolve_seeds(options.pop("seed", 0), options.pop("repeats", None))
    sample_count, prune = options.pop("trials", _DEFAULT_TRIALS), options.pop("prune", False)
    axes = {key: value for key, value in options.items() if isinstance(value, list | Range)}
    fixed = {key: value for key, value in options.items() if key not in axes}
    lists = [axis for axis in axes.values() if isinstance(axis, list)]
    trial_count = math.prod(map(len, lists)) if len(lists) == len(axes) else sample_count
    if trial_count > _MAX_RUNS:
        raise InputError(f"the grid has {trial_count:,} points, and the limit is {_MAX_RUNS:,}.")
    spec = SweepSpec(name, fixed, axes, seeds, trial_count, prune and trial_count > 1)
    # Conflicts involve at most two settings, so validate all pairs of list values and range bounds.
    assignments = [
        {key: value}
        for key, axis in axes.items()
        for value in (axis if isinstance(axis, list) else (axis.low, axis.high))
        if key in _INTERDEPENDENT_SETTINGS
    ]
    for first, second in itertools.combinations([{}, {}, *assignments], 2):
        spec.build_settings(spec.midpoint | first | second, 0)
    return spec


def _resolve_seeds(seed: int | list[int], repeats: int | None) -> list[int]:
    if not isinstance(seed, list):
        return list(range(seed, seed + (repeats or _DEFAULT_REPEATS)))
    if repeats not in (None, len(seed)):
        raise InputError(f"repeats is {repeats}, but seed has {len(seed)} values. Remove repeats.")
    return seed
