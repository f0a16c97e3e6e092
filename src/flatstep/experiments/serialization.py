"""Atomic writes, versioned JSON files and tensor files. Only tensor files import torch."""

__lazy_modules__ = ["torch"]

import io
import json
import os
import pickle
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from flatstep.errors import InputError

_REPLACE_RETRY_DELAYS_SECONDS = (0.01, 0.03, 0.1, 0.3, 0.6)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `path` if the context exits without an exception."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for delay in _REPLACE_RETRY_DELAYS_SECONDS:
            # Windows raises PermissionError while another process has `path` open.
            with suppress(PermissionError):
                temporary_path.replace(path)
                return
            time.sleep(delay)
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)  # errors from write() have no file name
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. The caller must hold the directory's lock."""
    for path in directory.glob(".*.partial"):
        path.unlink()


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    """Write `content` to `path` atomically, with `version` under the key "format"."""
    text = json.dumps({"format": version, **content}, indent=2, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read a file that `write_json` wrote, or raise InputError if it is corrupt or too new."""
    try:
        return validate_format(path, json.loads(path.read_bytes()), max_version)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def validate_format(path: Path, content: dict[str, Any], max_version: int) -> dict[str, Any]:
    """Return `content`, or raise InputError if its "format" is missing or above `max_version`."""
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by flatstep. Use another directory.")
    if content["format"] > max_version:
        raise InputError(
            f"{path} has format {content['format']}, and this version of flatstep reads up to "
            f"format {max_version}. Upgrade flatstep."
        )
    return content


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    """Serialize `content` with `torch.save`, and write it to `path` atomically."""
    # Serialize in memory first: on a full disk, torch.save raises an error without the cause.
    torch.save(content, buffer := io.BytesIO())
    with buffer.getbuffer() as view:
        write_bytes(path, view)


def read_tensors(path: Path) -> dict[str, Any]:
    """Load a file that `write_tensors` wrote onto the CPU, or raise InputError if it is corrupt."""
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load does not verify the checksums
                raise zipfile.BadZipFile(f"checksum mismatch in {member}")
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError) as error:
        raise InputError(
            f"{path} is corrupt ({error}). Restore it, or delete it to restart the run."
        ) from error
    return content
