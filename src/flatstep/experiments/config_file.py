"""The settings of one run from a TOML file in the format of a sweep plan."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flatstep.errors import InputError
from flatstep.experiments.config import Settings, format_flag
from flatstep.experiments.sweeps.parsing import parse_plan, read_plan_file


def read_config(file: str | Path, **overrides: Any) -> Settings:
    """Read the settings of a run, as ``flatstep train --config`` does.

    Args:
        file: The path of a TOML file, or the name of a config file that flatstep includes.
        **overrides: Settings that replace those in the file. If the file has several
            ``[methods]`` tables, `method` is the name of the one to use.

    Returns:
        The settings. If the file lists several seeds, they have the first.

    Raises:
        InputError: If the file is invalid, or describes more than one run per seed.
    """
    plan = read_plan_file(Path(file).expanduser())
    if isinstance(tables := plan.get("methods"), Mapping) and tables:
        name = overrides.pop("method", next(iter(tables)) if len(tables) == 1 else None)
        if name not in tables:
            raise InputError(f"Select a table of {file} with --method: {', '.join(tables)}.")
        plan["methods"] = {name: tables[name]}
    plan.pop("repeats", None)
    spec, *others = parse_plan(plan, overrides)
    if name := "method" if others else next(iter(spec.axes), None):
        raise InputError(
            f"{file} has several values for {name}. Pass one as {format_flag(name)}, or use "
            "flatstep sweep."
        )
    return spec.build_settings({}, spec.seeds[0])
