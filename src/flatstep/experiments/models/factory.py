"""Model construction from a built-in name, a hub name or a ``module:factory`` path."""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from flatstep._compat import get_signature
from flatstep.errors import InputError
from flatstep.experiments.config import PRETRAINED_PREFIX
from flatstep.experiments.models import fused_batch_norm, networks, pretrained
from flatstep.experiments.models.definition import compute_definition_digest
from flatstep.experiments.models.wide_resnet import build_wide_resnet

RESNET_FACTORIES: dict[str, Callable[..., nn.Module]] = {
    "resnet20": partial(networks.build_cifar_resnet, 20),
    "resnet32": partial(networks.build_cifar_resnet, 32),
    "resnet56": partial(networks.build_cifar_resnet, 56),
    "resnet18": networks.build_resnet18,
    "wrn-16-8": partial(build_wide_resnet, 16, 8),
    "wrn-28-10": partial(build_wide_resnet, 28, 10),
}
BUILTIN_FACTORIES: dict[str, Callable[..., nn.Module]] = {
    "mlp": networks.build_mlp,
    "cnn": networks.build_cnn,
    "transformer": networks.VisionTransformer,
    **RESNET_FACTORIES,
}
# The fused kernel amortizes its compilation time over about eight epochs of CIFAR.
_MIN_PIXELS_FOR_FUSION = 8 * 50_000 * 32 * 32


def is_user_factory(name: str) -> bool:
    """Return whether building the model `name` imports a module that `name` specifies."""
    return ":" in name and not name.startswith(PRETRAINED_PREFIX)


def resolve_model_factory(name: str) -> Callable[..., nn.Module]:
    """Return the factory of the model `name`, or raise InputError if it cannot be imported."""
    if name in BUILTIN_FACTORIES:
        return BUILTIN_FACTORIES[name]
    if name.startswith(PRETRAINED_PREFIX):
        pretrained.get_config(name)
        return partial(pretrained.build_pretrained_model, name)
    if not is_user_factory(name):
        names = ", ".join(BUILTIN_FACTORIES)
        raise InputError(f"--model must be {names}, timm/NAME or module:factory, not {name!r}.")
    if (cwd := str(Path.cwd())) not in sys.path:
        sys.path.append(cwd)  # installed packages take precedence
    try:
        factory: Callable[..., nn.Module] = pkgutil.resolve_name(
            ":".join(_parse_factory_name(name))
        )
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load --model {name}: {error}") from error
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"--model {name} must name a function or a class that builds a model.")
    return factory


def build_model(name: str, input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build the model `name`.

    The factory receives those of `input_shape`, `in_channels` and `num_classes` that it declares.

    Raises:
        InputError: If the factory requires other arguments, or returns no trainable module.
    """
    factory = resolve_model_factory(name)
    available = {
        "input_shape": input_shape,
        "in_channels": input_shape[0],
        "num_classes": num_classes,
    }
    signature = get_signature(factory)
    arguments = {key: value for key, value in available.items() if key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"Cannot call --model {name}: {error}. A factory may accept {', '.join(available)}."
        ) from error
    model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"--model {name} returned {type(model).__name__}, not a torch.nn.Module.")
    if not any(param.requires_grad for param in model.parameters()):
        raise InputError(f"--model {name} has no trainable parameters.")
    return model


def hash_user_model(name: str, input_shape: tuple[int, ...], num_classes: int) -> str | None:
    """Return the digest of the definition of a user's model, or None for any other model."""
    if not is_user_factory(name):
        return None
    build = partial(build_model, name, input_shape, num_classes)
    return compute_definition_digest(_parse_factory_name(name)[0], build)


def _parse_factory_name(name: str) -> tuple[str, str]:
    module, _, attribute = name.partition(":")
    return module.removesuffix(".py"), attribute


def enable_fused_batch_norm(model: nn.Module, pixel_count: int) -> None:
    """Enable the bf16 CPU kernel if `pixel_count`, summed over all epochs, is large enough."""
    layers = [
        module for module in model.modules() if isinstance(module, networks.ConvNormActivation)
    ]
    if layers and pixel_count >= _MIN_PIXELS_FOR_FUSION and fused_batch_norm.can_compile():
        for layer in layers:
            layer.use_fused_kernel = True
