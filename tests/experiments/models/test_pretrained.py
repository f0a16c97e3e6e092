import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support.files import generate_pixels, write_class_directories
from support.fixtures import assert_identical
from support.runs import run_until_second_epoch

import flatstep
from flatstep import InputError, Settings, train
from flatstep.experiments.data.builder import DatasetBuilder
from flatstep.experiments.models import pretrained

NAME = "timm/resnet18.a1_in1k"


def test_input_size_and_normalization_follow_model_configuration(tmp_path):
    settings = Settings(data=write_class_directories(tmp_path / "data"), model=NAME)
    prepared = DatasetBuilder().prepare_dataset(settings, torch.device("cpu"))
    assert (prepared.input_shape, prepared.data.input_shape) == ((3, 224, 224), (3, 16, 16))
    assert prepared.settings.lr == 0.0012  # its weights are 6 times as large as is usual
    assert prepared.normalization.mean == pytest.approx([123.675, 116.28, 103.53])
    assert (prepared.settings.recipe, prepared.settings.augment) == (
        "fine-tune",
        "resized-crop-flip",
    )


def test_fine_tuning_learns_resumes_exactly_and_loads_without_download(monkeypatch):
    monkeypatch.setattr("flatstep.experiments.training.run._MIN_CHECKPOINT_INTERVAL_SECONDS", 2)
    for index in range(40):  # horizontal or vertical stripes, in mixed sizes
        stripes = np.repeat(generate_pixels(12, 1, 3, seed=index), 12, 1)
        image = Image.fromarray(stripes.swapaxes(0, index % 2)).resize((60 + index, 90 - index), 0)
        Path(f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        image.save(f"data/{index % 2}/{index}.jpg")
    settings = Settings(
        data="data", model=NAME, image_size=48, epochs=2, batch_size=16, validation=0
    )
    assert train(settings, "reference").test_accuracy == 100

    run_until_second_epoch(settings, "resumed")
    train(settings, "resumed")
    weights = torch.load("resumed/weights.pt")
    assert_identical(weights, torch.load("reference/weights.pt"))
    original = timm.create_model(NAME.removeprefix("timm/"), pretrained=True).conv1.weight
    assert 0 < (weights["conv1.weight"] - original).norm() < 0.02 * original.norm()
    monkeypatch.setattr(
        timm.models._builder, "load_pretrained", lambda *_, **__: pytest.fail("download")
    )
    predictions = flatstep.predict("resumed", "data")
    assert [p.class_name for p in predictions] == ["0"] * 20 + ["1"] * 20


@pytest.mark.parametrize(
    "name", ["test_vit.r160_in1k", "test_convnext.r160_in1k", "levit_128s.fb_dist_in1k"]
)
def test_other_architectures_get_new_head_and_size(name):
    model = pretrained.build_pretrained_model(f"timm/{name}", (1, 64, 64), 3, load_weights=False)
    assert torch.equal(model.eval()(torch.randn(2, 1, 64, 64)), torch.zeros(2, 3))


def test_missing_timm_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        train(Settings(model=NAME))


def test_unknown_name_and_tabular_data_raise():
    with pytest.raises(InputError, match=f"Did you mean {NAME}"):
        train(Settings(model="timm/resnet18.a1_in1kk"))
    np.savez("table.npz", x=generate_pixels(10, 4), y=np.arange(10) % 2)
    with pytest.raises(InputError, match="requires images"):
        train(replace(Settings(model=NAME), data="table.npz"))
