import pkgutil
import re
from inspect import Parameter, signature
from pathlib import Path
from types import SimpleNamespace

import pytest

import flatstep
from flatstep.experiments.config import format_flag
from flatstep.experiments.registry import METHODS

# The constructors have no corresponding default for these arguments.
ARGUMENTS_WITHOUT_DEFAULT = {
    "cssam-loss": {"curvature"},  # the command uses LossCurvature(), without calibration
    "cssam-gradient": {"rho", "curvature"},
    "perturbed-sgd": {"noise"},
}


def get_defaults(cls):
    parameters = signature(cls.__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not Parameter.empty}


@pytest.mark.parametrize("name", METHODS)
def test_defaults_equal_constructor_defaults(name):
    entry = METHODS[name]
    cls = pkgutil.resolve_name(f"flatstep.methods.{entry.factory}")
    assert issubclass(cls, flatstep.Method)
    trainer = SimpleNamespace(settings=flatstep.Settings(), min_loss=None)
    arguments = entry.convert_options(trainer, **entry.defaults)
    # The trainer interprets these options itself.
    excluded = {"lr", "rho_schedule", "aim", "perturb", *ARGUMENTS_WITHOUT_DEFAULT.get(name, ())}
    actual = {key: value for key, value in arguments.items() if key not in excluded}
    expected = get_defaults(flatstep.Method) | get_defaults(cls)
    assert actual == {key: expected[key] for key in actual}


def test_curvature_defaults_equal_class_defaults():
    defaults = METHODS["cssam-loss"].defaults
    assert flatstep.LossCurvature(defaults["h0"], defaults["h1"]) == flatstep.LossCurvature()


def test_documented_defaults_equal_registry_defaults():
    page = (Path(__file__).parents[2] / "docs/train.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `([a-z-]+)` \| `(--lr .*)` \|$", page, re.M))
    assert rows.keys() == METHODS.keys()
    for name, documented in rows.items():
        defaults = {
            format_flag(option): value if isinstance(value, str) else f"{value:g}"
            for option, value in METHODS[name].defaults.items()
            if value is not None
        }
        assert set(re.findall(r"(\S+) (\S+)", documented)) <= defaults.items()
