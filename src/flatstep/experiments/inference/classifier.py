"""`flatstep.load_model`, and the module that it returns."""

from pathlib import Path

import torch
from torch import Tensor, nn

from flatstep.engine.rng_state import preserve_rng_state
from flatstep.errors import InputError
from flatstep.experiments.data.batching import resize_images
from flatstep.experiments.models import factory, pretrained
from flatstep.experiments.serialization import read_tensors
from flatstep.experiments.training.run_directory import BEST_WEIGHTS_FILENAME, WEIGHTS_FILENAME
from flatstep.experiments.training.stored_run import StoredRun


class Classifier(nn.Module):
    """A trained network with its input normalization. It returns one logit per class.

    Inputs have the units of the training data, in any dtype: **pixels are from 0 to 255**, and not
    from 0 to 1. Images have the shape (batch, channels, height, width), and are resized if their
    size differs from that in `input_shape`.

    Attributes:
        network: The network, which takes normalized inputs.
        classes: The class name of each logit.
        input_shape: The shape of one input: (channels, height, width) or (features,).
        memory_format: The format in which `network` receives its inputs.
    """

    mean: Tensor
    std: Tensor
    memory_format = torch.contiguous_format

    def __init__(
        self,
        network: nn.Module,
        classes: list[str],
        input_shape: tuple[int, ...],
        mean: list[float],
        std: list[float],
    ) -> None:
        super().__init__()
        self.network, self.classes, self.input_shape = network, classes, input_shape
        for name, values in {"mean": mean, "std": std}.items():
            self.register_buffer(name, torch.tensor(values).view(-1, *[1] * len(input_shape[1:])))

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dim() != 1 + len(self.input_shape) or inputs.shape[1] != self.input_shape[0]:
            raise InputError(
                f"The model takes a batch of inputs of shape {self.input_shape}, but the batch has "
                f"shape {tuple(inputs.shape)}."
            )
        inputs = (inputs.to(self.mean.dtype) - self.mean) / self.std
        if inputs.shape[2:] != self.input_shape[1:]:
            inputs = resize_images(inputs, self.input_shape[1:])
        logits: Tensor = self.network(inputs.contiguous(memory_format=self.memory_format))
        return logits[:, : len(self.classes)]


def load_model(run: str | Path, *, model: str | None = None, best: bool = False) -> Classifier:
    """Load the trained model of a run onto the CPU, in evaluation mode.

    Args:
        run: A run directory. A method's directory in a sweep selects its best trial.
        model: The ``module:factory`` of your own model. It is required for such a run, because
            flatstep does not import a module that only the run directory names.
        best: Load the weights of the best validation epoch instead of those of the last epoch.

    Returns:
        A module that includes the input normalization, and has the class names in `classes`.

    Raises:
        InputError: If the run has no such weights, or `model` is missing or differs from the run's.
    """
    return build_classifier(open_stored_run(run, model), best)


def open_stored_run(path: str | Path, model: str | None) -> StoredRun:
    """Open the run in `path`, and raise InputError if it would ignore `model`."""
    run = StoredRun(path, model)
    if model not in (None, run.settings.model):
        raise InputError(
            f"The run in {path} uses the model {run.settings.model}, not {model}. Omit --model."
        )
    return run


def build_classifier(run: StoredRun, best: bool) -> Classifier:
    """Build the model of `run`, and load the weights of its last or its best epoch."""
    settings, data = run.settings, run.metadata["data"]
    weights_path = run.directory.path / (BEST_WEIGHTS_FILENAME if best else WEIGHTS_FILENAME)
    if not weights_path.exists():
        result = run.directory.read_result()
        cause = f"its status is {result.status}" if result else "it is unfinished"
        cause = "it had no validation split" if best and result and not result.best_epoch else cause
        raise InputError(f"The run in {run.directory.path} has no {weights_path.name}: {cause}.")
    name, classes = str(settings.model), data["classes"]
    shape = settings.get_input_shape(tuple(data["input_shape"]))
    with preserve_rng_state():
        if settings.is_pretrained:
            network = pretrained.build_pretrained_model(
                name, shape, len(classes), load_weights=False
            )
        else:
            network = factory.build_model(name, shape, len(classes))
        if any(map(nn.parameter.is_lazy, network.state_dict(keep_vars=True).values())):
            network.eval()(torch.zeros(2, *shape))
    run.validate_model(network, shape)
    try:
        network.load_state_dict(read_tensors(weights_path))
    except RuntimeError as error:
        raise InputError(f"{weights_path} does not match the model {name}: {error}") from error
    return Classifier(network, classes, shape, data["mean"], data["std"]).eval()
