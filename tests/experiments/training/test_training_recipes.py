import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from support.files import generate_pixels, run_command

import flatstep
from flatstep import InputError, Settings, read_config, train
from flatstep.experiments.data.builder import DatasetBuilder
from flatstep.experiments.models.factory import build_model
from flatstep.experiments.reproductions.table3 import Table3Options
from flatstep.experiments.runtime import DistributedContext
from flatstep.experiments.training.evaluation import recompute_batch_norm
from flatstep.experiments.training.optimizer_factory import set_learning_rate
from flatstep.experiments.training.trainer import Trainer

CONFIG_DIRECTORY = Path(flatstep.__file__).parent / "experiments/configs"


def build_trainer(**options):
    cpu, settings = torch.device("cpu"), Settings(**{"precision": "fp32"} | options)
    return Trainer(DatasetBuilder().prepare_dataset(settings, cpu), DistributedContext(cpu))


def train_first_step(**options):
    trainer = build_trainer(**options)
    next(trainer.iter_steps())
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters())


def read_settings(directory):
    return json.loads(Path(directory, "run.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ({}, "standard"),
        ({"method": "sgd", "measure_every": None}, "standard"),
        ({"measure_every": 2}, "standard"),
        ({"rho": 1}, "plain"),
        ({"lr": 3, "rho": 3, "h0": 1, "h1": 10}, "plain"),
        ({"model": "cnn"}, "plain"),
        ({"base": "adamw"}, "plain"),
        ({"recipe": "plain"}, "plain"),
        ({"recipe": "standard", "rho": 1}, "standard"),
    ],
    ids=str,
)
def test_default_recipe_depends_on_model_and_hyperparameters(options, recipe):
    np.savez("images.npz", x=generate_pixels(12, 16, 16, 3), y=np.arange(12) % 2)
    stored = read_settings(train(Settings(data="images.npz", epochs=1, **options)).folder)
    expected = {"plain": (0, 0, "constant"), "standard": (0.9, 5e-4, "cosine")}[recipe]
    actual = stored["momentum"], stored["weight_decay"], stored["schedule"]
    assert (stored["recipe"], actual) == (recipe, expected)


def test_explicit_zero_overrides_recipe():
    settings = Settings(recipe="standard", momentum=0, schedule="constant").with_defaults()
    assert (settings.momentum, settings.schedule, settings.epochs) == (0, "constant", 200)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "step"}, [1] * 6 + [0.2] * 6 + [0.04] * 4 + [0.008] * 4),
        ({"warmup": 0.2}, [0.25, 0.5, 0.75] + [1] * 17),
        (
            {"warmup": 0.1, "schedule": "cosine"},
            [0.5] + [math.cos(math.pi * index / 40) ** 2 for index in range(1, 20)],
        ),
    ],
    ids=str,
)
def test_learning_rate_follows_schedule(options, expected):
    settings, optimizer = Settings(lr=1, epochs=10, **options), SimpleNamespace(param_groups=[{}])
    for index, rate in enumerate(expected):
        set_learning_rate(optimizer, settings, index, steps_per_epoch=2)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize("method", ["cssam-loss", "sam-sps"])
def test_lower_bound_is_minimum_of_smoothed_loss(method):
    trainer = build_trainer(method=method, label_smoothing=0.2)
    optimal_logits = torch.tensor([[0.82] + [0.02] * 9]).log()
    expected = torch.nn.functional.cross_entropy(
        optimal_logits, torch.tensor([0]), label_smoothing=0.2
    )
    owner = trainer.optimizer.curvature if method == "cssam-loss" else trainer.optimizer
    assert owner.f_star == pytest.approx(expected.item())
    assert not torch.equal(
        train_first_step(method=method), train_first_step(method=method, label_smoothing=0.2)
    )


def test_accumulation_equals_full_batch_unless_perturbed_per_micro_batch():
    expected = train_first_step()
    torch.testing.assert_close(train_first_step(accumulate=3), expected)
    assert not torch.allclose(
        train_first_step(accumulate=3, per_micro_batch=True), expected, atol=1e-5
    )


def test_saved_weights_are_moving_average():
    trainer = build_trainer(model="cnn", ema=0.4)
    expected = trainer.copy_weights()
    for count, _ in enumerate(trainer.iter_steps(), 1):
        decay = min(0.4, count / (count + 9))
        for name, value in trainer.model.state_dict().items():
            if value.is_floating_point():
                expected[name] = decay * expected[name] + (1 - decay) * value
    torch.testing.assert_close(trainer.copy_weights(), expected)


@pytest.mark.parametrize("name", ["weights.pt", "best-weights.pt"])
@pytest.mark.parametrize("method", ["momentum-sam", "perturbed-sgd"])
def test_one_pass_method_saves_batch_norm_statistics_of_saved_weights(method, name):
    options = {"model": "cnn", "method": method, "rho": 2, "epochs": 2, "batch_size": 647}
    train(Settings(**options, precision="fp32"), "run")
    trainer = build_trainer(**options)
    trainer.model.load_state_dict(torch.load(f"run/{name}"))
    convolution, norm = trainer.model[0]
    activations = convolution(trainer.loader.get_fixed_batch(2 * 647)[0])
    torch.testing.assert_close(norm.running_mean, activations.mean((0, 2, 3)))


def test_recomputation_keeps_statistics_of_frozen_batch_norm():
    frozen, model = torch.nn.BatchNorm1d(2).eval(), torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    frozen.train = lambda mode: frozen
    frozen.running_mean.fill_(5)
    recompute_batch_norm(model.append(frozen), [torch.ones(4, 2), 3 * torch.ones(4, 2)], model)
    assert [layer.running_mean.tolist() for layer in model] == [[2, 2], [5, 5]]
    assert model[0].momentum == 0.1


@pytest.mark.parametrize(("name", "millions"), [("wrn-16-8", 10.96), ("wrn-28-10", 36.48)])
def test_wide_resnet_has_published_size(name, millions):
    with torch.device("meta"):
        model = build_model(name, (3, 32, 32), 10)
        assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)


def test_batch_exceeding_memory_raises_and_accumulation_fits(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4e7))
    with pytest.raises(InputError, match=r"batch requires more memory .* --accumulate"):
        build_trainer(model="resnet20", batch_size=1024)
    assert (
        build_trainer(model="resnet20", batch_size=1024, accumulate=8).loader.micro_batch_size
        == 128
    )


@pytest.mark.parametrize(
    "path", sorted(CONFIG_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem
)
def test_included_config_is_valid_and_documented(path):
    settings = read_config(path.stem)
    assert path.stem.startswith(f"{settings.model}-{settings.data}-")
    assert f"`{path.stem}`" in (Path(__file__).parents[3] / "docs/train.md").read_text("utf-8")


def test_paper_config_equals_table3_cell():
    (spec,) = Table3Options(("resnet20-cifar10",), ("cssam-loss",)).build_specs()
    expected = spec.build_settings(spec.midpoint, spec.seeds[0]).with_defaults(augment="crop-flip")
    assert read_config("resnet20-cifar10-cssam-paper").with_defaults() == expected


def test_flags_override_config_even_at_their_defaults():
    Path("run.toml").write_text('method = "asam"\nrho = [1, 2]\nseed = 7\nepochs = 1\nema = 0.9')
    completed = run_command(
        "train", "--config=run.toml", "--rho=1", "--eta=0.1", "--seed=0", "--out=run"
    )
    assert completed.returncode == 0, completed.stderr
    expected = {"method": "asam", "rho": 1, "eta": 0.1, "seed": 0, "epochs": 1, "ema": 0.9}
    assert read_settings("run").items() >= expected.items()


def test_config_with_several_runs_requires_a_choice():
    Path("plan.toml").write_text(
        "repeats = 2\n[methods.sam]\nrho = [1, 2]\n[methods.sgd]\nlr = 0.3"
    )
    with pytest.raises(InputError, match="with --method: sam, sgd"):
        read_config("plan.toml")
    with pytest.raises(InputError, match="several values for rho"):
        read_config("plan.toml", method="sam")
    assert read_config("plan.toml", method="sgd") == replace(Settings(), method="sgd", lr=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_micro_batch": True}, "requires --accumulate"),
        ({"per_micro_batch": True, "accumulate": 2, "method": "looksam"}, "per_micro_batch"),
        ({"accumulate": 2, "capture": True}, "omit --accumulate"),
        ({"accumulate": 200}, r"times --accumulate \(200\)"),
        ({"image_size": 5000}, "from 1 to 4096"),
        ({"cutout": 9}, "exceeds the image size"),
        ({"model": "cnn", "accumulate": 128}, "batch norm requires two"),
        ({"warmup": 5}, "--warmup must be a fraction"),
        ({"head_lr": 5}, "only to a pretrained"),
    ],
    ids=str,
)
def test_invalid_recipe_option_raises(options, message):
    with pytest.raises(InputError, match=message):
        train(Settings(**options))


def test_table3_precision_applies_to_all_cells_in_its_own_directory():
    options = Table3Options(precision="fp32")
    assert {spec.fixed_settings["precision"] for spec in options.build_specs()} == {"fp32"}
    assert options.get_directory(Path()) == Path("table3-fp32")
