"""The values of ``--method``. Importing this module does not import torch.

To add a method whose options are already fields of `Settings`, add one entry to `METHODS`.
"""

__lazy_modules__ = ["flatstep.methods.curvature", "flatstep.methods.noise"]

from collections.abc import Callable
from typing import Any, NamedTuple

from flatstep.methods.curvature import GradientCurvature, LossCurvature
from flatstep.methods.noise import Gaussian, GradientNoise, UniformBall

Options = dict[str, Any]


class MethodEntry(NamedTuple):
    """The definition of one command-line method.

    Attributes:
        factory: The optimizer class as ``module:name``, relative to `flatstep.methods`.
        defaults: Every option that the method accepts, with its default value.
        convert_options: Maps the `Trainer` and the option values to the keyword arguments of
            `factory`. By default each option is passed under its own name.
        is_one_pass: Whether a perturbed step has no pass at the unperturbed parameters.
    """

    factory: str
    defaults: Options
    convert_options: Callable[..., Options] = lambda _, **options: options
    is_one_pass: bool = False


def _convert_loss_curvature(trainer: Any, h0: float, h1: float, **options: Any) -> Options:
    return options | {"curvature": LossCurvature(h0, h1, trainer.min_loss)}


def _add_lower_bound(trainer: Any, **options: Any) -> Options:
    return options | {"f_star": trainer.min_loss}


def _convert_gradient_curvature(_: object, l0: float, l1: float, **options: Any) -> Options:
    return options | {"curvature": GradientCurvature(l0, l1)}


def _convert_noise(trainer: Any, noise: str, rho: Any, **options: Any) -> Options:
    options["seed"] = trainer.settings.seed
    if noise == "gradient":
        sampler = GradientNoise(trainer.compute_loss, trainer.loader.sample_batch, level=rho)
        return options | {"noise": sampler}
    return options | {"noise": Gaussian(rho) if noise == "gaussian" else UniformBall(rho)}


# Options that are shared by all perturbing methods, by those with two passes, and by those whose
# first pass may use a part of the batch.
_PERTURBATION = {"rho_schedule": "constant", "every": 1, "start": 0.0, "perturb": "all"}
_TWO_PASS = _PERTURBATION | {"measure_every": None}
_WITH_AIM = _TWO_PASS | {"aim": 1.0}

METHODS = {
    "cssam-loss": MethodEntry(
        "cssam:CSSAM",
        {"lr": 1.0, "rho": 1.0, "h0": 1.0, "h1": 10.0, **_WITH_AIM},
        _convert_loss_curvature,
    ),
    "cssam-gradient": MethodEntry(
        "cssam:CSSAM",
        {"lr": 0.4, "rho": 0.4, "l0": 0.5, "l1": 1.0, **_WITH_AIM},
        _convert_gradient_curvature,
    ),
    "sam": MethodEntry("sam:SAM", {"lr": 0.1, "rho": 0.05, **_WITH_AIM}),
    "usam": MethodEntry("usam:USAM", {"lr": 0.1, "rho": 0.1, **_WITH_AIM}),
    "asam": MethodEntry("asam:ASAM", {"lr": 0.1, "rho": 0.5, "eta": 0.01, **_WITH_AIM}),
    "gsam": MethodEntry("gsam:GSAM", {"lr": 0.1, "rho": 0.05, "alpha": 0.4, **_TWO_PASS}),
    "wsam": MethodEntry("wsam:WSAM", {"lr": 0.1, "rho": 0.05, "c": 0.9, **_TWO_PASS}),
    "looksam": MethodEntry(
        "looksam:LookSAM", {"lr": 0.1, "rho": 0.05, "k": 5, "alpha": 0.7, **_TWO_PASS}
    ),
    "friendly-sam": MethodEntry(
        "friendly_sam:FriendlySAM",
        {"lr": 0.1, "rho": 0.05, "sigma": 1.0, "decay": 0.9, **_TWO_PASS},
    ),
    "momentum-sam": MethodEntry(
        "momentum_sam:MomentumSAM", {"lr": 0.1, "rho": 0.3, **_PERTURBATION}, is_one_pass=True
    ),
    "unified-sam": MethodEntry(
        "unified_sam:UnifiedSAM", {"lr": 0.1, "rho": 0.1, "lam": 0.5, **_WITH_AIM}
    ),
    "sam-sps": MethodEntry(
        "sam_sps:SAMSPS", {"lr": 1.0, "rho": 0.1, "lam": 1.0, **_TWO_PASS}, _add_lower_bound
    ),
    "perturbed-sgd": MethodEntry(
        "perturbed_sgd:PerturbedSGD",
        {"lr": 0.1, "rho": 1.0, "noise": "gaussian", **_PERTURBATION},
        _convert_noise,
        is_one_pass=True,
    ),
    # SAM with rho=0 is bitwise identical to the base optimizer, and also skips non-finite steps.
    "sgd": MethodEntry("sam:SAM", {"lr": 0.1}),
}
METHOD_OPTION_NAMES = list(dict.fromkeys(name for m in METHODS.values() for name in m.defaults))
