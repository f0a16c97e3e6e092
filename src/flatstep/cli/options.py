"""The fields of `Settings` as command-line options that are None unless the user passes them."""

from collections.abc import Callable
from dataclasses import fields, make_dataclass
from typing import Any

from flatstep.experiments.config import Settings


def create_options_class(convert_type: Callable[[Any], Any]) -> Any:
    """Return a dataclass with the fields of `Settings`, whose types `convert_type` maps."""
    options_class = make_dataclass(
        "Options",
        [(field.name, convert_type(field.type) | None, None) for field in fields(Settings)],
        namespace={"__doc__": Settings.__doc__},
        frozen=True,
        kw_only=True,
    )
    options_class.__module__ = __name__  # cyclopts does not expand standard library types
    return options_class


def get_passed_options(options: object) -> dict[str, Any]:
    """Return the options that the user has passed, by name."""
    return {name: value for name, value in vars(options).items() if value is not None}
