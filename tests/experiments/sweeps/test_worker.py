import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support.files import COMMAND

from flatstep.experiments.sweeps import worker


@pytest.mark.parametrize(
    ("platform", "expected"), [("linux", "forkserver"), ("darwin", "spawn"), ("win32", "spawn")]
)
def test_start_method_depends_on_platform(platform, expected, monkeypatch):
    multiprocessing = Mock()
    multiprocessing.get_context.return_value.Pipe.return_value = Mock(), Mock()
    monkeypatch.setattr(worker, "multiprocessing", multiprocessing)
    monkeypatch.setattr(worker, "sys", SimpleNamespace(platform=platform))
    worker.start_workers()
    multiprocessing.get_context.assert_called_once_with(expected)


def test_spawned_worker_executes_calls(monkeypatch):
    monkeypatch.setattr(worker, "sys", SimpleNamespace(platform="darwin"))
    (spawned,) = worker.start_workers()
    try:
        assert spawned.call_method("detect_resources", "cpu").devices == ["cpu"]
    finally:
        spawned.close()


def test_workers_release_semaphores_on_exit(monkeypatch):
    # Requires a new interpreter: a forked one shares the resource tracker that reports leaks.
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    model = "support.sweep_processes:build_model_with_semaphore"
    arguments = ["sweep", "--epochs", "1", "--repeats", "1", "--model", model]
    completed = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=180)
    assert completed.returncode == 0, completed.stderr
    assert "leaked" not in completed.stdout + completed.stderr
