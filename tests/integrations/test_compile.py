"""A model compiled by Inductor, which needs a C++ compiler."""

import shutil

import pytest
import torch
from support.fixtures import TrainingFixture
from support.methods import AuxiliaryLoss
from torch import nn

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")


def create_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.parametrize("model_argument", ["inner", "compiled"])
@pytest.mark.sample_variants(1)
def test_compiled_model_is_not_recompiled_and_matches_eager(method, model_argument):
    torch.compiler.reset()
    fixture = TrainingFixture(None, create_model)
    inner, fixture.model = (
        fixture.model,
        torch.compile(fixture.model, fullgraph=True, dynamic=False),
    )
    model = inner if model_argument == "inner" else fixture.model
    fixture.opt = method(fixture.base, model, every=2, loss_fn=AuxiliaryLoss(fixture.model))
    fixture.train(1)
    with torch.compiler.set_stance("fail_on_recompile"):
        fixture.train(4, first_step=1)
    eager = TrainingFixture(method, create_model, every=2).train(5)
    torch.testing.assert_close(inner.state_dict(), eager.model.state_dict())


def test_compiled_training_step_matches_eager(method):
    torch.compiler.reset()
    fixture = TrainingFixture(method, create_model)
    step = torch.compile(lambda: fixture.opt.step(fixture.closure), backend="eager")
    for _ in range(3):
        step()
    torch.testing.assert_close(
        fixture.get_weights(), TrainingFixture(method, create_model).train(3).get_weights()
    )


def test_compiled_closure_matches_eager(method):
    torch.compiler.reset()
    fixture, external = TrainingFixture(method, create_model), nn.Parameter(torch.tensor(2.0))

    @torch.compile(backend="eager")
    def closure():
        loss = fixture.compute_loss()
        (loss + 3 * external).backward()
        return loss.detach()

    fixture.opt.step(closure)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(2):
            fixture.opt.step(closure)
    assert external.grad == 9
    torch.testing.assert_close(
        fixture.get_weights(), TrainingFixture(method, create_model).train(3).get_weights()
    )
