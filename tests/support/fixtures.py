"""A small training problem, and exact comparisons."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

from flatstep.engine.rng_state import seed_global_rngs

BASES = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1),
    "momentum": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda params: torch.optim.AdamW(params, lr=0.01),
}


def create_stateful_model():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


def create_smooth_model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class TrainingFixture:
    """A model, a batch and an optimizer. Instances with equal arguments are identical."""

    def __init__(
        self, method, model=create_stateful_model, base="momentum", dtype=torch.float32, **options
    ):
        seed_global_rngs(1)
        self.model = model() if dtype is None else model().to(dtype)
        self.x = torch.randn(12, 4).to(dtype or torch.float32)
        self.y = torch.randint(3, (12,))
        self.base = BASES.get(base, base)(self.model.parameters())
        self.opt = method(self.base, self.model, **options) if method else self.base
        self.evaluated_weights = []
        """The weights at every call of the closure."""

    def compute_loss(self, rows=slice(None)):
        return F.cross_entropy(self.model(self.x[rows]), self.y[rows])

    def closure(self):
        self.evaluated_weights.append(self.get_weights())
        loss = self.compute_loss()
        loss.backward()
        return loss

    def train(self, step_count=3, first_step=0):
        for step in range(first_step, first_step + step_count):
            seed_global_rngs(100 + step)
            self.opt.zero_grad()
            self.opt.step(self.closure)
        return self

    def run_warmup(self):
        """Take two steps, so that momentum exists and LookSAM's next step has both passes."""
        self.train(2).evaluated_weights.clear()
        return self

    def get_weights(self):
        return flatten_tensors(self.model.parameters())

    def get_state_snapshot(self):
        return deepcopy({"model": self.model.state_dict(), "optimizer": self.opt.state_dict()})


def flatten_tensors(tensors):
    parts = [t.detach().to_dense().flatten() for t in tensors]
    return torch.cat([(torch.view_as_real(p).flatten() if p.is_complex() else p) for p in parts])


def assert_identical(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected
