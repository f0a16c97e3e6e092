import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.files import generate_pixels, run_command
from torch.overrides import TorchFunctionMode

from flatstep import InputError, ProbeOptions, Settings, probe, sweep, train
from flatstep.experiments.probing import measurements

FAST_OPTIONS = ProbeOptions(sample=64, steps=4)


def test_sam_minimum_is_flatter_than_sgd_minimum():
    noisy = Settings(method="sgd", lr=0.3, label_noise=0.2, epochs=30, precision="fp32")
    runs = [train(noisy, "sgd").folder, train(replace(noisy, method="sam", rho=0.3), "_$^$").folder]
    # At radius=0.1, a few pre-activations near ReLU's kink cause most of the average sharpness, and
    # rounding decides which: changing lr by 2e-7 moves the ratio between 0.40 and 0.69. At radius=1
    # the mean covers ten times as many, and the ratio stays between 0.46 and 0.53.
    sgd, sam = probe(runs, "out", ProbeOptions(sample=256, radius=1.0, steps=100))
    for metric in ("top_eigenvalue", "trace", "worst_sharpness", "average_sharpness"):
        assert getattr(sam, metric) < 0.7 * getattr(sgd, metric)
    for envelope in (sam.by_gradient, sam.by_loss):
        ratios = [
            envelope.scale(loss, grad_norm) / curvature
            for loss, grad_norm, curvature in torch.tensor(sam.points)
        ]
        assert 1 < min(ratios) < 1.03
    stored = json.loads(Path("out/probe.json").read_text())
    assert (stored["format"], [run["name"] for run in stored["runs"]]) == (1, ["sgd", "_$^$"])
    assert stored["runs"][1]["trace"] == {"value": sam.trace, "error": sam.trace.error}
    assert Path("out/probe.png").read_bytes().startswith(b"\x89PNG")


def test_command_trains_and_probes_transformer():
    completed = run_command(
        "probe", *["--model", "transformer", "--epochs", "1", "--steps", "2", "--sample", "16"]
    )
    assert completed.returncode == 0, completed.stderr
    assert "top eigenvalue" in completed.stdout
    assert "--rho applies only to a new run" in run_command("probe", "runs", "--rho", "2").stderr


def test_data_is_located_from_other_directory_and_verified(monkeypatch):
    np.savez("a.npz", x=generate_pixels(40, 6, 6, 3), y=np.arange(40) % 2)
    run = train(Settings(data="a.npz", model="cnn", epochs=1), "run").folder.absolute()
    original_files = {path: path.read_bytes() for path in run.iterdir()}
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    (first,) = probe([run], options=FAST_OPTIONS)
    assert original_files == {path: path.read_bytes() for path in run.iterdir()}
    moved = Path("../a.npz").rename("b.npz")
    assert probe([run], options=FAST_OPTIONS, data=moved)[0].points == first.points
    with pytest.raises(InputError, match="was not trained on digits"):
        probe([run], data="digits")


def test_method_directory_of_sweep_selects_best_trial():
    (manifest,) = sweep({"method": "sgd", "lr": [0.001, 0.1], "epochs": 1, "repeats": 1})
    (result,) = probe(["sweep/sgd"], options=FAST_OPTIONS)
    assert (result.name, result.test_accuracy) == ("sgd", manifest.winner.score.last_test_accuracy)
    with pytest.raises(InputError, match="such as sweep/sgd"):
        probe(["sweep"])


def test_diverged_or_missing_run_raises():
    diverged = train(Settings(method="sgd", lr=1e9, epochs=3), "run").folder
    for directory, message in ((diverged, "diverged"), (".", "not a run directory")):
        with pytest.raises(InputError, match=message):
            probe([directory])


class DtypeRecorder(TorchFunctionMode):
    """Records the dtypes of all intermediate results that require a gradient."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.requires_grad:
            self.dtypes.add(result.dtype)
        return result


@pytest.mark.parametrize("has_float64", [False, True])
def test_loss_uses_float64_only_if_device_supports_it(has_float64, monkeypatch):
    monkeypatch.setattr(
        measurements, "get_scalar_dtype", lambda _: torch.float64 if has_float64 else torch.float32
    )
    trainer = SimpleNamespace(model=torch.nn.Linear(3, 2), settings=Settings(), min_loss=None)
    with DtypeRecorder() as recorder:
        measurements._create_loss_fn(trainer, torch.randn(4, 3), torch.arange(4) % 2)()
    assert (torch.float64 in recorder.dtypes) == has_float64
