"""The settings of a training run. Importing this module does not import torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from flatstep.errors import InputError
from flatstep.experiments import recipes
from flatstep.experiments.registry import METHOD_OPTION_NAMES, METHODS

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]

AUTO_TUNED_SETTINGS = ("rho", "lr", "h0", "h1")
PRETRAINED_PREFIX = "timm/"
_FULL_BATCH_SETTINGS = ("measure_every", "capture", "per_micro_batch")

# The numeric type, a predicate, and the description of the constraint for error messages.
_Constraint = tuple[type, Callable[[Any], bool], str]
_POSITIVE: _Constraint = (Real, lambda value: 0 < value < 1e38, "a number in (0, 1e38)")
_NON_NEGATIVE: _Constraint = (Real, lambda value: 0 <= value < math.inf, "a finite number >= 0")
_FRACTION: _Constraint = (Real, lambda value: 0 <= value < 1, "a fraction in [0, 1)")
_COUNT: _Constraint = (Integral, lambda value: value >= 1, "an integer >= 1")
_CONSTRAINTS: dict[str, _Constraint] = {
    **dict.fromkeys(["lr", "l0", "head_lr"], _POSITIVE),
    **dict.fromkeys(["rho", "h0", "h1", "l1", "eta", "alpha", "sigma"], _NON_NEGATIVE),
    **dict.fromkeys(["weight_decay", "mixup"], _NON_NEGATIVE),
    **dict.fromkeys(["momentum", "label_noise", "validation", "c", "decay", "start"], _FRACTION),
    **dict.fromkeys(["warmup", "label_smoothing", "ema"], _FRACTION),
    **dict.fromkeys(["epochs", "batch_size", "accumulate", "examples"], _COUNT),
    **dict.fromkeys(["k", "every", "measure_every"], _COUNT),
    "image_size": (Integral, lambda value: 1 <= value <= 4096, "an integer from 1 to 4096"),
    "lam": (Real, lambda value: 0 <= value <= 1, "a number in [0, 1], 1/t or 1-1/t"),
    **dict.fromkeys(
        ["aim", "cutout_probability"], (Real, lambda value: 0 < value <= 1, "a fraction in (0, 1]")
    ),
    **dict.fromkeys(["seed", "cutout"], (Integral, lambda value: value >= 0, "an integer >= 0")),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a training run. None selects the default of the recipe or the dataset.

    Args:
        data: digits (default), mnist, fashion-mnist, cifar10 or cifar100; or a path to their
            official files, to an .npz file, or to a directory with one subdirectory per class.
        model: mlp, cnn, transformer, resnet20, resnet32, resnet56, resnet18, wrn-16-8, wrn-28-10,
            a pretrained model such as timm/resnet18.a1_in1k, or module:factory. The default is
            mlp for tabular data and images under 16 pixels, otherwise resnet20.
        recipe: The defaults of the other options. plain has a constant learning rate, 60 epochs
            and no regularization. standard has momentum, weight decay, a cosine schedule and 200
            epochs; train selects it for built-in ResNets unless a hyperparameter of the method,
            such as lr or rho, is set. fine-tune is the default for pretrained models.
        method: The optimization method (default cssam-loss).
        auto: Select lr, rho, h0 and h1 of cssam-loss from gradients at the initial parameters.
        lr: The learning rate. The default depends on the method and the recipe.
        rho: The perturbation size, or the noise level of perturbed-sgd.
            The default depends on the method.
        h0: The intercept of the curvature scale h0 + h1 * loss in cssam-loss (default 1).
        h1: The slope of the curvature scale in cssam-loss (default 10 in the plain recipe).
        l0: The intercept of the curvature scale l0 + l1 * gradient norm in cssam-gradient
            (default 0.5).
        l1: The slope of the curvature scale in cssam-gradient (default 1).
        noise: The noise distribution of perturbed-sgd (default gaussian). gradient is the
            difference between the gradients of two random batches, times the learning rate.
        eta: The constant that asam adds to the magnitude of each parameter (default 0.01).
        alpha: The coefficient of the orthogonal gradient component in gsam (default 0.4) and
            looksam (default 0.7).
        c: The coefficient of the sharpness term in wsam (default 0.9).
        k: The interval, in steps, between the two-pass steps of looksam (default 5).
        sigma: The fraction of the gradient's moving average that friendly-sam subtracts
            (default 1).
        decay: The decay rate of the moving average in friendly-sam (default 0.9).
        lam: Interpolates between USAM (0) and SAM (1): a number, 1/t or 1-1/t.
            The default is 0.5 in unified-sam and 1 in sam-sps.
        rho_schedule: The schedule of rho, updated every step (default constant).
        every: Perturb only every n-th step (default 1).
        start: The fraction of the run's steps before the first perturbation (default 0).
        aim: The fraction of each batch that the first pass uses (default 1).
        perturb: The parameters to perturb: all (default), or norm for normalization layers.
        measure_every: Record the gradient distortion, the curvature and the loss increase on
            every n-th perturbed step. This requires no additional pass.
        base: The base optimizer, which applies the update.
        momentum: The momentum of SGD.
        weight_decay: The weight decay of the base optimizer.
        schedule: The learning rate schedule. step multiplies the rate by 0.2 after 30%, 60% and
            80% of the run. The rate is updated every epoch, or every step with a warm-up.
        warmup: The fraction of the run's steps over which the learning rate rises linearly.
        head_lr: The learning rate of a pretrained model's new head (default 0.01).
        ema: The decay rate of an exponential moving average of the weights, such as 0.999. The
            run evaluates and saves the average.
        epochs: The number of training epochs.
        batch_size: The number of examples per step.
        accumulate: The number of micro-batches into which each batch is divided, to save memory.
        per_micro_batch: Compute each micro-batch's perturbation from its own gradient.
        label_smoothing: The probability mass that the training loss spreads over all classes.
        examples: The maximum number of examples in each split.
        label_noise: The fraction of training labels to replace with an incorrect class.
        validation: The fraction of the training data to hold out for selecting the best epoch;
            0 disables validation. The default is the dataset's validation split, otherwise 0.1.
        augment: Random shifts (crop) or random regions of 50% to 100% of the area
            (resized-crop), and horizontal flips. The default for color images is crop-flip, or
            resized-crop-flip for pretrained models and photos; otherwise it is none.
        cutout: The side length in pixels of a random square that is erased in training images.
        cutout_probability: The fraction of the images to which cutout applies (default 1).
        mixup: The concentration alpha of mixup, which blends pairs of examples; 0 disables it.
        image_size: The side length in pixels to which images in class directories are resized.
            The default is a pretrained model's input size, or else their own size up to 64.
        precision: The precision of the forward pass; parameters remain float32. The default is
            bf16 if the device supports it natively.
        capture: Replay each step as one CUDA graph. This has not yet been run on a GPU.
        seed: The seed for initialization, the validation split, label noise and batch order
            (default 0).

    Raises:
        InputError: If a value is invalid, or two settings conflict.
    """

    data: str | Path = "digits"
    model: str | None = None
    recipe: Literal["plain", "standard", "fine-tune"] | None = None
    method: MethodName = "cssam-loss"
    auto: bool = False
    lr: float | None = None
    rho: float | None = None
    h0: float | None = None
    h1: float | None = None
    l0: float | None = None
    l1: float | None = None
    noise: Literal["gaussian", "ball", "gradient"] | None = None
    eta: float | None = None
    alpha: float | None = None
    c: float | None = None
    k: int | None = None
    sigma: float | None = None
    decay: float | None = None
    lam: float | Literal["1/t", "1-1/t"] | None = None
    rho_schedule: Literal["constant", "cosine"] | None = None
    every: int | None = None
    start: float | None = None
    aim: float | None = None
    perturb: Literal["all", "norm"] | None = None
    measure_every: int | None = None
    base: Literal["sgd", "adamw"] | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    schedule: Literal["constant", "cosine", "step"] | None = None
    warmup: float | None = None
    head_lr: float | None = None
    ema: float = 0.0
    epochs: int | None = None
    batch_size: int | None = None
    accumulate: int = 1
    per_micro_batch: bool = False
    label_smoothing: float | None = None
    examples: int | None = None
    label_noise: float = 0.0
    validation: float | None = None
    augment: Literal["none", "crop", "crop-flip", "resized-crop", "resized-crop-flip"] | None = None
    cutout: int | None = None
    cutout_probability: float = 1.0
    mixup: float = 0.0
    image_size: int | None = None
    precision: Literal["fp32", "bf16"] | None = None
    capture: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                object.__setattr__(self, field.name, validate_setting(field.name, value))
        self._validate_combination()

    def _validate_combination(self) -> None:
        accepted = METHODS[self.method].defaults
        for name in METHOD_OPTION_NAMES:
            if name not in accepted and getattr(self, name) is not None:
                raise InputError(
                    f"{format_flag(name)} has no effect with --method {self.method}, which accepts "
                    f"{', '.join(map(format_flag, accepted))}."
                )
        if self.auto and self.method != "cssam-loss":
            raise InputError(f"--auto is for --method cssam-loss, not {self.method}.")
        if self.auto and (names := self.changed().keys() & AUTO_TUNED_SETTINGS):
            raise InputError(f"--auto chooses {format_flag(min(names))}. Pass only one of them.")
        if self.auto and self.is_pretrained:
            raise InputError(f"--auto is for training from scratch, not for --model {self.model}.")
        if self.head_lr and not self.is_pretrained:
            raise InputError("--head-lr applies only to a pretrained --model.")
        if self.base == "adamw" and self.momentum:
            raise InputError("--momentum has no effect with --base adamw. Remove one of them.")
        if (self.aim or 1) < 1 and (names := {k for k in _FULL_BATCH_SETTINGS if getattr(self, k)}):
            flag = format_flag(min(names))
            raise InputError(f"{flag} requires full batches: omit --aim {self.aim}.")
        if self.accumulate > 1 and self.capture:
            raise InputError(
                f"--capture requires full batches: omit --accumulate {self.accumulate}."
            )
        if self.per_micro_batch and self.accumulate == 1:
            raise InputError("--per-micro-batch requires --accumulate 2 or more.")
        if self.h0 == 0 and self.h1 == 0:
            raise InputError("--h0 and --h1 must not both be 0.")

    @classmethod
    def stored(cls, values: dict[str, Any]) -> "Settings":
        """Deserialize the settings of a run.json or sweep.json file.

        Args:
            values: The setting values by name.

        Returns:
            The validated settings.

        Raises:
            InputError: If a value is invalid, or a name is unknown to this version.
        """
        if unknown := values.keys() - {field.name for field in fields(cls)}:
            raise InputError(f"The stored setting {min(unknown)} is unknown. Upgrade flatstep.")
        return cls(**values)

    @property
    def data_name(self) -> str:
        """The dataset name, or the last component of the path in `data`."""
        return Path(self.data).absolute().name

    def changed(self) -> dict[str, Any]:
        """Return the settings that differ from the field defaults, by name."""
        return {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}

    @property
    def is_pretrained(self) -> bool:
        """Whether `model` names a pretrained model."""
        return str(self.model).startswith(PRETRAINED_PREFIX)

    def get_input_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one model input. Images are enlarged to a pretrained model's size."""
        size = self.image_size
        return (stored_shape[0], size, size) if size else stored_shape

    def get_identity(self) -> dict[str, Any]:
        """Return the resolved settings that directory names hash.

        It omits defaults, so that a new field renames no directory, and `recipe`, whose effect is
        in the other values.
        """
        omitted = recipes.PLAIN_DEFAULTS | {"recipe": self.recipe}
        return {name: value for name, value in self.changed().items() if value != omitted.get(name)}

    def with_defaults(self, weight_scale: float | None = None, **defaults: Any) -> "Settings":
        """Return a copy in which defaults replace the settings that are None.

        Args:
            weight_scale: The typical magnitude of a pretrained model's weights. AdamW's default
                learning rate is proportional to it, and remains None without it.
            **defaults: Defaults in addition to those of the recipe and the method.

        Returns:
            The copy. With `auto`, lr, rho, h0 and h1 remain None.
        """
        recipe = self.recipe or ("fine-tune" if self.is_pretrained else "plain")
        base = self.base or ("sgd" if self.momentum else None)
        defaults = recipes.get_recipe_defaults(recipe, self.method, base) | defaults
        if self.is_pretrained:
            defaults["head_lr"] = recipes.DEFAULT_HEAD_LR
            if (recipe, defaults["base"]) == ("fine-tune", "adamw"):
                defaults["lr"] = weight_scale and recipes.scale_lr(defaults["lr"], weight_scale)
        names = defaults.keys() - (AUTO_TUNED_SETTINGS if self.auto else ())
        return replace(self, **{k: defaults[k] for k in names if getattr(self, k) is None})


def validate_setting(name: str, value: Any) -> Any:
    """Validate the setting `name` in isolation, and return `value` in its canonical type."""
    annotation = Settings.__annotations__[name]
    choices = get_literal_choices(annotation)
    if isinstance(value, str) and value in choices:
        return value
    if name in _CONSTRAINTS:
        numeric_type, is_valid, expected = _CONSTRAINTS[name]
        if isinstance(value, numeric_type) and not isinstance(value, bool) and is_valid(value):
            return int(value) if numeric_type is Integral else float(value)  # type: ignore[call-overload, arg-type]
    elif choices:
        expected = f"one of {choices}"
    elif isinstance(value, annotation):
        return value
    else:
        expected = "true or false" if annotation is bool else "a string"
    raise InputError(f"{format_flag(name)} must be {expected}, not {value!r}.")


def get_numeric_type(name: str) -> type | None:
    """Return Integral or Real for the setting `name`, or None if it is not numeric."""
    return _CONSTRAINTS[name][0] if name in _CONSTRAINTS else None


def format_flag(name: str) -> str:
    """Return the command-line flag of the setting `name`."""
    return "--" + name.replace("_", "-")


def format_differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Describe each setting in `current` that differs from `stored`. Defaults must be resolved."""
    names = [name for name in current if stored[name] != current[name] and name != "recipe"]
    return [f"{format_flag(name)} was {stored[name]}, not {current[name]}" for name in names]


def get_literal_choices(annotation: Any) -> tuple[str, ...]:
    """Return the values of the first `Literal` in `annotation`, or () if it contains none."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return next(filter(None, map(get_literal_choices, get_args(annotation))), ())
