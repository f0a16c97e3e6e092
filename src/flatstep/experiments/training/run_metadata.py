"""The identity of a run: the content of run.json and the default directory name.

Existing runs are found by the digests in this module, so their inputs are part of the format.
"""

import hashlib
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from flatstep.experiments.data.builder import PreparedDataset
from flatstep.experiments.models.factory import hash_user_model
from flatstep.experiments.models.networks import STORED_LAYER_NAMES
from flatstep.experiments.runtime import describe_environment
from flatstep.experiments.training.run_directory import RunDirectory
from flatstep.experiments.training.trainer import Trainer


def build_metadata(trainer: Trainer, prepared: PreparedDataset) -> dict[str, Any]:
    """Return the content of run.json."""
    settings, data = prepared.settings, prepared.data
    path = Path(settings.data).expanduser()
    return {
        "settings": asdict(settings) | {"data": str(settings.data)},
        "data": {
            "sha256": prepared.checksum,
            "path": str(path.absolute()) if path.exists() else None,
            "examples": {name: len(split) for name, split in data.splits.items()},
            "input_shape": data.input_shape,
            "mean": prepared.normalization.mean,
            "std": prepared.normalization.std,
            "classes": data.classes,
            "image_format": data.image_format and asdict(data.image_format),
        },
        "parameters": sum(param.numel() for param in trainer.model.parameters()),
        "architecture": compute_architecture_digest(trainer.model),
        "definition": hash_user_model(str(settings.model), prepared.input_shape, len(data.classes)),
        "processes": trainer.context.world_size,
        **describe_environment(trainer.context.device),
    }


def compute_architecture_digest(model: nn.Module) -> str:
    """Hash the layer types and parameter shapes of `model`, to detect an edited factory."""
    layers = [STORED_LAYER_NAMES.get(cls, cls.__name__) for cls in map(type, model.modules())]
    shapes = [tuple(param.shape) for param in model.parameters()]
    return hashlib.sha256(repr((layers, shapes)).encode()).hexdigest()


def find_default_directory(prepared: PreparedDataset, metadata: dict[str, Any]) -> Path:
    """Return the default directory of a run. In format 1, its name omits the model's definition."""
    path = get_default_directory(prepared, metadata["architecture"])
    directory, definition = RunDirectory(path), metadata["definition"]
    if definition is None or (
        directory.has_format_1 and directory.read_metadata().get("definition") in (None, definition)
    ):
        return path
    return get_default_directory(prepared, metadata["architecture"] + definition)


def get_default_directory(prepared: PreparedDataset, model_digest: str) -> Path:
    """Return ``runs/DATA-MODEL-METHOD-DIGEST``."""
    settings = prepared.settings
    values = settings.get_identity() | {"data": prepared.checksum + model_digest}
    digest = hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()
    parts = [settings.data_name[:40], str(settings.model), settings.method, digest[:8]]
    return Path("runs", re.sub(r"[^\w.]+", "-", "-".join(parts)).strip("-."))
