"""The values of ``--recipe``, each a set of defaults. This module does not import torch."""

from typing import Any, NamedTuple

from flatstep.experiments.registry import METHODS, Options


class Recipe(NamedTuple):
    """The defaults of one recipe.

    Attributes:
        shared: The defaults for all methods and base optimizers.
        by_base: Further defaults for each base optimizer.
        lr_factors: The factor on the method's default learning rate, by base optimizer.
        by_method: Replacements for the defaults in the method registry.
    """

    shared: Options
    by_base: dict[str, Options]
    lr_factors: dict[str, float]
    by_method: dict[str, Options]


# These values are omitted from the digests in directory names, so they must not change.
PLAIN_DEFAULTS: Options = {
    "base": "sgd",
    "momentum": 0.0,
    "weight_decay": 0.0,
    "schedule": "constant",
    "warmup": 0.0,
    "epochs": 60,
    "batch_size": 128,
    "label_smoothing": 0.0,
    "cutout": 0,
}

# The root mean square of the weights for which the fine-tune recipe states AdamW's learning rate.
_REFERENCE_WEIGHT_SCALE = 0.04
DEFAULT_HEAD_LR = 0.01

RECIPES = {
    "plain": Recipe({}, {}, {"adamw": 0.01}, {}),
    "standard": Recipe(
        {"epochs": 200, "schedule": "cosine", "warmup": 0.025, "weight_decay": 5e-4},
        {"sgd": {"momentum": 0.9}},
        {"adamw": 0.01},
        {"cssam-loss": {"lr": 0.15, "rho": 0.05, "h1": 1.0}},
    ),
    "fine-tune": Recipe(
        {
            "base": "adamw",
            "epochs": 10,
            "batch_size": 32,
            "schedule": "cosine",
            "warmup": 0.1,
        },
        {"adamw": {"weight_decay": 0.01}, "sgd": {"momentum": 0.9}},
        {"adamw": 0.002, "sgd": 0.03},
        # These perturbations grow with the gradient norm, which is about 10 in pretrained models.
        {
            "cssam-loss": {"lr": 0.1, "rho": 0.003, "h1": 1.0},
            "cssam-gradient": {"rho": 0.05},
            "usam": {"rho": 0.003},
            "unified-sam": {"rho": 0.005},
        },
    ),
}


def get_recipe_defaults(name: str, method: str, base: str | None) -> dict[str, Any]:
    """Return the defaults of the recipe `name` for `method` over `base`, or its own base."""
    recipe = RECIPES[name]
    defaults = PLAIN_DEFAULTS | METHODS[method].defaults | recipe.shared
    base = base or defaults["base"]
    defaults |= recipe.by_base.get(base, {}) | recipe.by_method.get(method, {})
    lr = defaults["lr"] * recipe.lr_factors.get(base, 1)
    return defaults | {"recipe": name, "base": base, "lr": lr}


def scale_lr(lr: float, weight_scale: float) -> float:
    """Adapt AdamW's learning rate to the magnitude of the weights, to two significant digits."""
    return float(f"{lr * weight_scale / _REFERENCE_WEIGHT_SCALE:.2g}")
