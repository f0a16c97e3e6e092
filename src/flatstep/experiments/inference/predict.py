"""`flatstep.predict`, which classifies files with the model of a run."""

import csv
import io
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from flatstep.errors import InputError
from flatstep.experiments.data.image_store import track_progress
from flatstep.experiments.inference import inputs
from flatstep.experiments.inference.classifier import build_classifier, open_stored_run
from flatstep.experiments.models.validation import configure_memory_format
from flatstep.experiments.runtime import select_device
from flatstep.experiments.serialization import write_bytes
from flatstep.experiments.text import escape_spreadsheet_cell
from flatstep.experiments.training.run_directory import validate_csv_output_path
from flatstep.experiments.training.stored_run import StoredRun

COLUMNS = ("path", "class", "probability")
_logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The most probable class of one image, or of one row of an array."""

    path: str
    class_name: str
    probability: float


def predict(
    run: str | Path,
    paths: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    model: str | None = None,
    best: bool = False,
    device: str | None = None,
) -> list[Prediction]:
    """Classify files, as ``flatstep predict`` does.

    Args:
        run: A run directory. A method's directory in a sweep selects its best trial.
        paths: Image files, directories to search recursively for images, or .npz files.
        out: A CSV file to write, with the columns path, class and probability.
        model: The ``module:factory`` of your own model, as in `load_model`.
        best: Use the weights of the best validation epoch instead of those of the last epoch.
        device: A torch device. The default is the available accelerator, otherwise the CPU.

    Returns:
        One prediction per image or array row, in the order of `paths`.

    Raises:
        InputError: If the run has no weights, an input is invalid, or `out` is not a CSV path.
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    if not (files := inputs.list_input_files([Path(path).expanduser() for path in paths])):
        raise InputError("Specify at least one image, directory or .npz file after the run.")
    if output_path := out and Path(out).expanduser():
        if output_path.suffix.lower() != ".csv":
            raise InputError(f"--out must end in .csv, not {output_path}.")
        validate_csv_output_path(output_path)
        output_path.parent.mkdir(parents=True, exist_ok=True)
    stream = _iter_predictions(open_stored_run(run, model), files, best, select_device(device))
    predictions = list(track_progress(stream, len(files), "Classifying"))
    if output_path:
        write_bytes(output_path, _format_csv(predictions))
    return predictions


def _iter_predictions(
    run: StoredRun, files: list[str], best: bool, device: torch.device
) -> Iterator[Prediction]:
    classifier = build_classifier(run, best).to(device)
    sample = torch.zeros(2, *classifier.input_shape, device=device)
    classifier.memory_format, _ = configure_memory_format(
        classifier.network, sample, class_count=1, batch_scale=1
    )
    batch_size = max(1, (run.settings.batch_size or 1) // run.settings.accumulate)
    for is_array, group in itertools.groupby(files, lambda file: file.lower().endswith(".npz")):
        group_files = list(group)
        batches = (
            (
                batch
                for file in group_files
                for batch in inputs.iter_array_batches(run, file, batch_size)
            )
            if is_array
            else inputs.iter_image_batches(run, group_files, batch_size)
        )
        for index, (names, examples) in enumerate(batches):
            if index == 0 and inputs.has_other_scale(run, examples):
                _logger.warning(
                    "%s appears to be scaled differently from the training data.", names[0]
                )
            with torch.inference_mode():
                logits = classifier(torch.from_numpy(examples).to(device).movedim(-1, 1))
            probabilities, indices = logits.softmax(1).max(1)
            classes = (classifier.classes[index] for index in indices.tolist())
            yield from map(Prediction, names, classes, probabilities.tolist())


def _format_csv(predictions: list[Prediction]) -> bytes:
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(COLUMNS)
    for path, class_name, probability in predictions:
        writer.writerow([*map(escape_spreadsheet_cell, (path, class_name)), f"{probability:.6f}"])
    text = buffer.getvalue()
    # Excel decodes a file as UTF-8 only if it starts with a byte order mark.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")
