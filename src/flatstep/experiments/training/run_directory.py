"""The output directory of one run. All files in it are written atomically."""

import csv
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec
from filelock import FileLock, Timeout

from flatstep.errors import InputError
from flatstep.experiments import serialization
from flatstep.experiments.config import Settings, format_differences
from flatstep.experiments.image_format import ImageFormat
from flatstep.experiments.training.confusion import Confusion
from flatstep.experiments.training.results import EpochMetrics, Result

# Format 2 of run.json adds settings, `definition` and `image_format`.
METADATA_FORMAT_VERSION, FORMAT_VERSION = 2, 1

METADATA_FILENAME = "run.json"
HISTORY_FILENAME = "history.csv"
CHECKPOINT_FILENAME = "checkpoint.pt"
WEIGHTS_FILENAME = "weights.pt"
BEST_WEIGHTS_FILENAME = "best-weights.pt"
CURVES_FILENAME = "curves.png"
RESULT_FILENAME = "result.json"
CONFUSION_FILENAME = "confusion.json"
LOCK_FILENAME = ".lock"
_logger = logging.getLogger(__name__)


class DataMetadata(TypedDict):
    """The "data" section of run.json."""

    sha256: str
    path: NotRequired[str | None]
    input_shape: list[int]
    mean: list[float]
    std: list[float]
    classes: list[str]
    image_format: NotRequired[ImageFormat | None]


class RunMetadata(TypedDict):
    """The sections of run.json that flatstep reads."""

    format: int
    settings: dict[str, Any]
    data: DataMetadata
    architecture: str
    definition: NotRequired[str | None]


def validate_csv_output_path(path: Path) -> None:
    """Raise InputError if writing the CSV file `path` would overwrite a run's history."""
    if path.name == HISTORY_FILENAME and path.with_name(METADATA_FILENAME).exists():
        raise InputError(f"--out {path} would overwrite a run's history. Use another path.")


def validate_output_directory(path: Path, data: str | Path) -> None:
    """Raise InputError if `path` is inside `data`, where it would be read as a class."""
    source = Path(data).expanduser().resolve()
    if source.is_dir() and path.resolve().is_relative_to(source):
        raise InputError(f"The output directory {path} is inside --data {data}. Use another --out.")


class RunDirectory:
    """Reads and writes the files of the run in `path`. Invalid files raise InputError."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def has_format_1(self) -> bool:
        """Whether the directory contains a run from before recipes and definition digests."""
        return (self.path / METADATA_FILENAME).exists() and self.read_metadata()["format"] == 1

    @contextmanager
    def acquire_lock(self, metadata: dict[str, Any]) -> Iterator[None]:
        """Lock the directory for the run that `metadata` describes, and create run.json.

        Raises:
            InputError: If the directory is locked, belongs to a different run, or contains
                files that the run would overwrite.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK_FILENAME).acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is training in {self.path}.") from None
        with lock:
            if is_existing_run := (self.path / METADATA_FILENAME).exists():
                self._validate_resume(metadata)
            else:
                self._validate_no_outputs()
                serialization.write_json(
                    self.path / METADATA_FILENAME, metadata, METADATA_FORMAT_VERSION
                )
            serialization.remove_partial_files(self.path)
            try:
                yield
            except Exception:
                # A run that fails before its first checkpoint does not reserve the directory.
                if not is_existing_run and not (self.path / CHECKPOINT_FILENAME).exists():
                    (self.path / METADATA_FILENAME).unlink()
                raise

    def _validate_resume(self, expected: dict[str, Any]) -> None:
        stored, settings = self.read_metadata(), expected["settings"]
        # Settings that are missing from run.json have their defaults. The data is compared by
        # checksum, so its path may change.
        stored_settings = vars(Settings.stored(stored["settings"]).with_defaults())
        stored_settings = stored_settings | {"data": settings["data"]}
        differences = format_differences(stored_settings, settings)
        if stored["data"]["sha256"] != expected["data"]["sha256"]:
            differences.insert(0, f"--data {stored['settings']['data']} had a different checksum")
        if not differences and stored["architecture"] != expected["architecture"]:
            differences.append("the model had a different architecture")
        if not differences and stored.get("definition") not in (None, expected["definition"]):
            differences.append(f"the code or the options of {settings['model']} have changed")
        if differences:
            raise InputError(
                f"{self.path} contains another run: {'; '.join(differences)}. Use another --out."
            )
        if expected["definition"] and "definition" not in stored:
            _logger.warning(
                "%s has no digest of the model's code. If you have edited it, use another --out.",
                self.path,
            )
            path = self.path / METADATA_FILENAME  # record the digest, to detect later edits
            content = serialization.read_json(path, 1) | {"definition": expected["definition"]}
            serialization.write_json(path, content, 1)

    def _validate_no_outputs(self) -> None:
        tensor_files = CHECKPOINT_FILENAME, WEIGHTS_FILENAME, BEST_WEIGHTS_FILENAME
        summaries = CURVES_FILENAME, CONFUSION_FILENAME, RESULT_FILENAME
        for name in (HISTORY_FILENAME, *tensor_files, *summaries):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} is not a run directory, and a run would overwrite its {name}. "
                    "Use another --out."
                )

    def read_metadata(self) -> RunMetadata:
        """Return the content of run.json, which must exist."""
        if not (path := self.path / METADATA_FILENAME).exists():
            raise InputError(f"{self.path} is not a run directory: it has no {path.name}.")
        try:
            return msgspec.convert(
                serialization.read_json(path, METADATA_FORMAT_VERSION), RunMetadata
            )
        except msgspec.ValidationError as error:
            raise InputError(f"{path} is corrupt: {error}.") from error

    def read_checkpoint(self) -> dict[str, Any] | None:
        """Return the trainer's state dict, or None if there is no checkpoint."""
        if not (path := self.path / CHECKPOINT_FILENAME).exists():
            return None
        return serialization.validate_format(path, serialization.read_tensors(path), FORMAT_VERSION)

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        """Write the trainer's state dict to checkpoint.pt, and its history to history.csv."""
        content = {"format": FORMAT_VERSION, **state}
        serialization.write_tensors(self.path / CHECKPOINT_FILENAME, content)
        self.write_history([EpochMetrics(**row) for row in state["history"]])

    def read_history(self) -> list[EpochMetrics]:
        """Return the rows of history.csv, or an empty list if it does not exist."""
        if not (path := self.path / HISTORY_FILENAME).exists():
            return []
        with self._wrap_parse_errors(path), path.open(newline="", encoding="utf-8-sig") as file:
            rows = [{k: cell or None for k, cell in row.items()} for row in csv.DictReader(file)]
            return msgspec.convert(rows, list[EpochMetrics], strict=False)

    def write_history(self, history: list[EpochMetrics]) -> None:
        """Write history.csv."""
        columns = [field.name for field in fields(EpochMetrics)]
        writer = csv.DictWriter(buffer := io.StringIO(), columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(vars, history))
        serialization.write_bytes(self.path / HISTORY_FILENAME, buffer.getvalue().encode())

    def read_result(self) -> Result | None:
        """Return the result, or None if the run has neither finished nor diverged."""
        if not (path := self.path / RESULT_FILENAME).exists():
            return None
        stored, history = serialization.read_json(path, FORMAT_VERSION), self.read_history()
        with self._wrap_parse_errors(path):
            result = msgspec.convert(stored | {"folder": self.path, "history": history}, Result)
        with self._wrap_parse_errors(self.path / HISTORY_FILENAME):
            if result.epochs != len(history):
                raise ValueError(f"it has {len(history)} of {result.epochs} epochs")
        return result

    def write_result(self, result: Result) -> None:
        """Write result.json."""
        content = {k: v for k, v in vars(result).items() if k not in ("folder", "history")}
        serialization.write_json(self.path / RESULT_FILENAME, content, FORMAT_VERSION)

    def read_confusion(self) -> Confusion | None:
        """Return the content of confusion.json, or None if it does not exist."""
        if not (path := self.path / CONFUSION_FILENAME).exists():
            return None
        content = serialization.read_json(path, FORMAT_VERSION)
        with self._wrap_parse_errors(path):
            return msgspec.convert(content, Confusion)

    def write_confusion(self, confusion: Confusion) -> None:
        """Write confusion.json."""
        content = msgspec.structs.asdict(confusion)
        serialization.write_json(self.path / CONFUSION_FILENAME, content, FORMAT_VERSION)

    @contextmanager
    def _wrap_parse_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(
                f"{path} is corrupt ({error}). Delete {self.path / RESULT_FILENAME} and repeat the "
                "training command to regenerate the result and the history from the checkpoint."
            ) from error
