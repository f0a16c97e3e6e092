import itertools
import json
import math
import warnings
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from support.files import generate_pixels, write_class_directories
from support.fixtures import assert_identical
from support.runs import load_weights, run_until_step

from flatstep import InputError, Settings, SkippedStepWarning, train
from flatstep.experiments.data import load_dataset
from flatstep.experiments.models import factory, networks
from flatstep.experiments.models.factory import build_model
from flatstep.experiments.registry import METHODS
from flatstep.experiments.training import objective
from flatstep.experiments.training.step_log import StepLog
from flatstep.experiments.training.trainer import Trainer

SHORT_RUN = Settings(epochs=3)
PASS_COUNTS = {"sgd": 44, "perturbed-sgd": 44, "momentum-sam": 44, "looksam": 44 + 9}


def read_files(directory):
    return {
        path.name: path.read_bytes() for path in Path(directory).iterdir() if path.name[0] != "."
    }


@pytest.mark.parametrize(
    ("options", "pass_count"),
    [
        *[({"method": name}, PASS_COUNTS.get(name, 88)) for name in METHODS],
        ({"rho": 0}, 44),
        ({"capture": True, "model": "cnn", "every": 2}, 66),
        ({"every": 4, "start": 0.5}, 44 + 6),
        ({"model": "cnn", "aim": 0.25, "perturb": "norm"}, 88),
        ({"base": "adamw", "momentum": 0}, 88),
        ({"method": "perturbed-sgd", "noise": "ball", "rho_schedule": "cosine"}, 44),
        ({"method": "perturbed-sgd", "noise": "gradient", "augment": "crop"}, 132),
        ({"model": "cnn", "ema": 0.9, "warmup": 0.3, "mixup": 0.2, "label_smoothing": 0.1}, 88),
        ({"augment": "resized-crop", "cutout": 2, "accumulate": 3, "per_micro_batch": True}, 88),
        ({"model": "cnn", "method": "momentum-sam", "accumulate": 2}, 44),
    ],
    ids=str,
)
def test_every_method_converges_and_resumes_exactly(options, pass_count, monkeypatch):
    monkeypatch.setattr("flatstep.experiments.training.run._MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    settings = Settings(
        epochs=4, weight_decay=1e-4, schedule="cosine", **{"momentum": 0.5} | options
    )
    result = train(settings, "reference")
    assert (result.status, result.gradient_evaluations) == ("finished", pass_count)
    assert result.test_accuracy > 60
    run_until_step(settings, "resumed", step_count=27)
    steps = []
    resumed = train(settings, "resumed", on_step=lambda progress: steps.append(progress.steps_done))
    assert steps == list(range(23, 45))
    for name in ("weights.pt", "best-weights.pt"):
        assert_identical(load_weights("resumed", name), load_weights("reference", name))
    histories = [[replace(row, seconds=0) for row in r.history] for r in (result, resumed)]
    assert histories[0] == histories[1]


def test_run_directory_contains_documented_files():
    state = torch.get_rng_state()
    result = train(Settings(epochs=4, method="sam", schedule="cosine", precision="fp32"))
    assert torch.equal(torch.get_rng_state(), state)
    assert read_files(result.folder).keys() == {
        *("run.json", "history.csv", "result.json", "curves.png", "confusion.json"),
        *("weights.pt", "best-weights.pt", "checkpoint.pt"),
    }
    run, summary = (
        json.loads((result.folder / n).read_text()) for n in ("run.json", "result.json")
    )
    checkpoint = load_weights(result.folder, "checkpoint.pt")
    assert (run["format"], summary["format"], checkpoint["format"]) == (2, 1, 1)
    assert (run["settings"]["rho"], run["versions"]["torch"]) == (0.05, torch.__version__)
    assert summary["test_accuracy"] == result.history[-1].test_accuracy
    assert summary["train_seconds"] == pytest.approx(sum(row.seconds for row in result.history))
    learning_rates = [0.1 * (1 + np.cos(np.pi * epoch / 4)) / 2 for epoch in range(4)]
    assert [row.step_size for row in result.history] == pytest.approx(learning_rates)
    assert [row.radius for row in result.history] == pytest.approx([0.05] * 4)
    best = result.history[result.best_epoch - 1]
    assert best.validation_accuracy == max(row.validation_accuracy for row in result.history)

    # run.json is sufficient for inference with the weights.
    data, test = run["data"], load_dataset("digits").test
    model = build_model("mlp", tuple(data["input_shape"]), len(data["classes"]))
    model.load_state_dict(load_weights(result.folder))
    logits = model((torch.tensor(test.inputs) - data["mean"][0]) / data["std"][0])
    assert 100 * (logits.argmax(1).numpy() == test.labels).mean() == pytest.approx(
        result.test_accuracy
    )


def test_best_epoch_is_none_without_validation_split():
    result = train(replace(SHORT_RUN, validation=0), "run")
    assert (result.best_epoch, result.gradient_evaluations) == (None, 3 * 12 * 2)


def test_completed_run_is_returned_and_not_overwritten():
    result, original_files = train(SHORT_RUN, "run"), read_files("run")
    assert train(SHORT_RUN, "run") == result
    with pytest.raises(InputError, match=r"--rho was 1.0, not 2.0; --seed was 0, not 1"):
        train(replace(SHORT_RUN, rho=2, seed=1), "run")
    assert read_files("run") == original_files
    assert train(SHORT_RUN).folder != train(replace(SHORT_RUN, seed=1)).folder


def test_data_is_identified_by_checksum_not_path():
    np.savez("a.npz", x=generate_pixels(40, 4), y=np.arange(40) % 2)
    result = train(replace(SHORT_RUN, data="a.npz"), "run")
    assert train(replace(SHORT_RUN, data=Path("a.npz").rename("b.npz")), "run") == result
    np.savez("a.npz", x=generate_pixels(40, 4, seed=1), y=np.arange(40) % 2)
    with pytest.raises(InputError, match="different checksum"):
        train(replace(SHORT_RUN, data="a.npz"), "run")


def test_unrelated_or_locked_directory_raises():
    Path("existing").mkdir()
    Path("existing/weights.pt").write_text("unrelated")
    with pytest.raises(InputError, match=r"would overwrite its weights\.pt"):
        train(SHORT_RUN, "existing")
    assert read_files("existing") == {"weights.pt": b"unrelated"}
    with FileLock("existing/.lock"), pytest.raises(InputError, match="Another process"):
        train(SHORT_RUN, "existing")


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda b: b[:5000], lambda b: b[:90_000] + b"flip" + b[90_004:]]
)
def test_corrupt_checkpoint_raises_and_is_preserved(corrupt_bytes):
    run_until_step(SHORT_RUN, "run", step_count=15)
    path = Path("run/checkpoint.pt")
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    original_files = read_files("run")
    with pytest.raises(InputError, match=r"checkpoint\.pt is corrupt"):
        train(SHORT_RUN, "run")
    assert read_files("run") == original_files


@pytest.mark.parametrize("lr", [1000, 1e30])
def test_divergence_is_reported_in_result(lr):
    result = train(Settings(method="usam", lr=lr), "run")
    assert (result.status, result.test_accuracy) == ("diverged", None)
    assert f"--lr {lr / 10:g}" in result.hint
    assert train(Settings(method="usam", lr=lr), "run") == result


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sgd", "rho": 0.1}, "--rho has no effect with --method sgd"),
        ({"l0": 1}, "--l0 has no effect"),
        ({"method": "sam", "noise": "ball"}, "--noise has no effect"),
        ({"method": "gsam", "aim": 0.5}, "--aim has no effect"),
        ({"base": "adamw", "momentum": 0.9}, "--momentum has no effect"),
        ({"perturb": "norm"}, "mlp has none"),
        ({"method": "unified-sam", "lam": "t"}, "--lam must be"),
        ({"method": "adam"}, "--method must be one of"),
        ({"lr": float("nan")}, "--lr must be a number in"),
        ({"label_noise": 40}, "--label-noise must be a fraction"),
        ({"epochs": 1.5}, "--epochs must be an integer"),
        ({"h0": 0, "h1": 0}, "not both be 0"),
        ({"data": "cifar1000"}, "--data must be digits"),
        ({"image_size": 8}, "--image-size applies to class directories"),
        ({"model": "vgg"}, "--model must be mlp"),
        ({"model": "missing:net"}, "No module named 'missing'"),
        ({"model": "torch.nn:Linear"}, "in_features"),
    ],
    ids=str,
)
def test_invalid_settings_raise_before_writing_output(options, message):
    with pytest.raises(InputError, match=message):
        train(Settings(**options), "run")
    assert not Path("run").exists()


def test_remainder_of_four_examples_does_not_degrade_accuracy():
    result = train(Settings(batch_size=129, seed=3, precision="fp32"))  # of 1,294 examples
    assert min(row.test_accuracy for row in result.history[30:]) > 92


def test_gradient_noise_uses_full_batch_size_when_batches_are_rebalanced(monkeypatch):
    sizes, loss = [], Trainer.compute_loss
    monkeypatch.setattr(
        Trainer, "compute_loss", lambda self, b: sizes.append(len(b[1])) or loss(self, b)
    )
    train(Settings(method="perturbed-sgd", noise="gradient", batch_size=1100, epochs=1))
    assert set(sizes) == {1100}


def test_changed_architecture_is_a_different_run(monkeypatch):
    directory = train(SHORT_RUN).folder
    monkeypatch.setitem(factory.BUILTIN_FACTORIES, "mlp", partial(networks.build_mlp, width=8))
    assert train(SHORT_RUN).folder != directory
    with pytest.raises(InputError, match="different architecture"):
        train(SHORT_RUN, directory)


def test_failure_before_first_checkpoint_frees_directory():
    run_until_step(SHORT_RUN, "run", step_count=1)
    assert train(replace(SHORT_RUN, seed=1), "run").status == "finished"


def test_output_directory_inside_data_raises(tmp_path):
    with pytest.raises(InputError, match="is inside --data"):
        train(replace(SHORT_RUN, data=write_class_directories(tmp_path / "pets")), "pets/run")


def test_skipped_steps_are_counted_without_warning(monkeypatch):
    compute_logits, call_indices = objective.compute_logits, itertools.count()
    monkeypatch.setattr(
        objective,
        "compute_logits",
        lambda *arguments: (
            compute_logits(*arguments) * (math.nan if next(call_indices) == 4 else 1)
        ),
    )
    with warnings.catch_warnings(action="error", category=SkippedStepWarning):
        assert train(Settings(epochs=1)).history[0].skipped_steps == 1


def test_epoch_does_not_retain_step_records(monkeypatch):
    # Their small tensors would fragment the heap, so that memory would grow with the dataset.
    references, live_counts, record_step = [], [], StepLog.record_step

    def record_reference(self, index, record, correct_count):
        references.extend(map(weakref.ref, (record.loss, correct_count)))
        live_counts.append(sum(reference() is not None for reference in references))
        record_step(self, index, record, correct_count)

    monkeypatch.setattr(StepLog, "record_step", record_reference)
    train(Settings(epochs=1))
    assert live_counts == [2] * 11
