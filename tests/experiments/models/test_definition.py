"""An edit to a user's model starts a new run, even if its layers and shapes are unchanged."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import flatstep
from flatstep import InputError, Settings

SOURCES = {
    "edited_model.py": """
import os, torch
from torch import nn
from edited_constants import SLOPE

class Net(nn.Linear):
    def forward(self, x):
        '''The logits.'''
        return nn.functional.leaky_relu(super().forward(self.dropout(x.flatten(1))), SLOPE)

def build():
    model = Net(64, 10)
    model.dropout = nn.Dropout(float(os.environ.get("DROPOUT", 0.1)))
    model.label = os.urandom(4).hex()
    model._config = {"rates": [os.environ.get("RATE")]}
    model.bias.data = torch.load("bias.pt")
    return model
""",
    "edited_constants.py": "SLOPE = 0.5",
}
SETTINGS = Settings(model="edited_model:build", epochs=1, examples=20)


@pytest.fixture(autouse=True)
def _write_sources(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("DROPOUT", "0.1")
    for name, source in SOURCES.items():
        Path(name).write_text(source)
    torch.save(torch.zeros(10), "bias.pt")


def train_in_new_import(out=None):
    for name in SOURCES:
        sys.modules.pop(Path(name).stem, None)
    return flatstep.train(SETTINGS, out)


def replace_text(name, old, new):
    Path(name).write_text(SOURCES[name].replace(old, new))


@pytest.mark.parametrize(
    "edit_model",
    [
        lambda _: replace_text("edited_model.py", "leaky_relu", "elu"),
        lambda _: replace_text("edited_constants.py", "0.5", "0.6"),
        lambda monkeypatch: monkeypatch.setenv("DROPOUT", "0.2"),
        lambda monkeypatch: monkeypatch.setenv("RATE", "0.2"),
        lambda _: torch.save(torch.ones(10), "bias.pt"),
    ],
    ids=["forward", "imported constant", "option", "nested option", "loaded weights"],
)
def test_edited_model_is_a_different_run(edit_model, monkeypatch):
    directory = train_in_new_import().folder
    edit_model(monkeypatch)
    assert train_in_new_import().folder != directory
    with pytest.raises(InputError, match=r"code or the options .* have changed"):
        train_in_new_import(directory)
    assert len({row.name for row in flatstep.report("runs", [])}) == 2


def test_comments_and_docstrings_do_not_change_the_run():
    expected = train_in_new_import()
    replace_text("edited_model.py", "'''The logits.'''", "# A comment.\n")
    assert train_in_new_import() == expected


def test_edit_without_reload_does_not_store_old_model_as_new_run():
    directory = train_in_new_import().folder
    replace_text("edited_constants.py", "0.5", "0.6")
    assert flatstep.train(SETTINGS).folder == directory
    assert train_in_new_import().folder != directory


def test_edited_model_is_a_different_sweep():
    plan = SETTINGS.changed() | {"repeats": 1}
    flatstep.sweep(plan)
    replace_text("edited_constants.py", "0.5", "0.6")
    with pytest.raises(InputError, match="different code"):
        flatstep.sweep(plan)


@pytest.mark.parametrize(
    "use_run",
    [
        flatstep.load_model,
        lambda run, **options: flatstep.predict(run, "x.npz", **options),
        lambda run, **options: flatstep.probe(
            [run], "probe", flatstep.ProbeOptions(4, steps=1), **options
        ),
    ],
    ids=["load_model", "predict", "probe"],
)
def test_stored_factory_is_imported_only_if_user_names_it(use_run):
    directory = train_in_new_import().folder
    np.savez("x.npz", x=np.zeros((1, 8, 8)))
    del sys.modules["edited_model"]
    with pytest.raises(InputError, match="pass --model edited_model:build"):
        use_run(directory)
    assert "edited_model" not in sys.modules
    assert use_run(directory, model="edited_model:build")
