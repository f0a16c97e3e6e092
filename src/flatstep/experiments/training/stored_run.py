"""An untrusted run directory that is opened for prediction or probing."""

import logging
from pathlib import Path

from torch import nn

from flatstep.errors import InputError
from flatstep.experiments.config import Settings
from flatstep.experiments.models.factory import hash_user_model, is_user_factory
from flatstep.experiments.sweeps.manifest import MANIFEST_FILENAME, read_manifest
from flatstep.experiments.training.run_directory import RunDirectory
from flatstep.experiments.training.run_metadata import compute_architecture_digest

_logger = logging.getLogger(__name__)


class StoredRun:
    """The metadata of a run. It never imports a module that only run.json names.

    Args:
        path: A run directory, or a method's directory in a sweep, which selects its best trial.
        model: The ``module:factory`` of the run's model, if that is not built in or pretrained.

    Attributes:
        settings: The stored settings, with the factory that the caller has named.

    Raises:
        InputError: If `path` is not a run directory, or `model` is required and missing.
    """

    def __init__(self, path: str | Path, model: str | None) -> None:
        self.directory = RunDirectory(_resolve_run(Path(path).expanduser()))
        self.metadata = self.directory.read_metadata()
        stored = self.metadata["settings"]
        if is_user_factory(name := str(stored.get("model"))):
            if model is None:
                raise InputError(
                    f"The run in {path} uses the model {name!r}, and loading that runs its code. "
                    f"If you trust it, pass --model {name} (in Python, model={name!r})."
                )
            stored = stored | {"model": model}
        self.settings = Settings.stored(stored)

    def validate_model(self, model: nn.Module, input_shape: tuple[int, ...]) -> None:
        """Raise InputError if `model` has other layers than the run's; warn for other edits."""
        name, path = str(self.settings.model), self.directory.path
        if compute_architecture_digest(model) != self.metadata["architecture"]:
            raise InputError(f"The architecture of {name} differs from that in {path}.")
        expected, class_count = (
            self.metadata.get("definition"),
            len(self.metadata["data"]["classes"]),
        )
        if expected and hash_user_model(name, input_shape, class_count) != expected:
            _logger.warning("The code of %s has changed since the run in %s.", name, path)


def _resolve_run(path: Path) -> Path:
    if methods := [file.parent for file in sorted(path.glob(f"*/{MANIFEST_FILENAME}"))]:
        raise InputError(f"{path} is a sweep. Pass a method's directory, such as {methods[0]}.")
    manifest_path = path / MANIFEST_FILENAME
    best_trial = read_manifest(manifest_path).winner if manifest_path.exists() else None
    return path / best_trial.run if best_trial else path
