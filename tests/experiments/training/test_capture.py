"""A run that replays graphs gives the same weights as an eager run."""

from dataclasses import replace

import pytest
import torch
from support.backends import Backend
from support.runs import load_weights, run_until_step

from flatstep import Settings, train
from flatstep.engine.graph_recorder import GraphRecorder


@pytest.fixture(params=["simulated", "cuda"])
def device(request):
    with Backend(request.param).activate() as backend:
        yield backend.device


@pytest.mark.parametrize(
    "options",
    [
        *[{"method": name} for name in ("sgd", "looksam", "momentum-sam", "perturbed-sgd")],
        {
            "model": "resnet20",
            "base": "adamw",
            "precision": "bf16",
            "batch_size": 4,
            "examples": 28,
        },
        {"model": "transformer", "base": "adamw"},
        {"model": "mlp", "auto": True, "measure_every": 3},
        {"every": 4, "start": 0.5, "rho_schedule": "cosine", "perturb": "norm"},
        {"ema": 0.9, "mixup": 0.2, "label_smoothing": 0.1, "cutout": 2, "augment": "resized-crop"},
    ],
    ids=str,
)
def test_resumed_captured_run_matches_eager_run(options, device, monkeypatch):
    graphs, record = [], GraphRecorder.record
    monkeypatch.setattr(GraphRecorder, "record", lambda *a: graphs.append(a) or record(*a))
    monkeypatch.setattr("flatstep.experiments.training.run._MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    shared = {"model": "cnn", "epochs": 3, "warmup": 0.2, "augment": "crop", "precision": "fp32"}
    shared |= {"batch_size": 16, "examples": 120}
    settings = Settings(**shared | options, capture=True)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        eager = train(replace(settings, capture=False), "eager", device=device)
        assert not graphs
        run_until_step(settings, "captured", step_count=10, device=device)
        captured = train(settings, "captured", device=device)
    assert 1 <= len(graphs) <= 4
    assert captured.gradient_evaluations == eager.gradient_evaluations
    torch.testing.assert_close(
        load_weights("captured"), load_weights("eager"), rtol=1e-3, atol=1e-4
    )
