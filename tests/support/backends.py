"""A small training problem on each combination of device, execution mode and base optimizer."""

import math
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flatstep
from flatstep.engine import scalars
from flatstep.engine.graph_recorder import GraphRecorder
from flatstep.engine.rng_state import seed_global_rngs

NO_FAULT, LOSS_FAULT, GRADIENT_FAULT = range(3)
BASE_FACTORIES = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.01),
}


class MockCUDAGraph(TorchDispatchMode):
    """Like a CUDA graph, repeats the recorded operators on the same memory, and no Python code."""

    def __init__(self, work, inputs):
        super().__init__()
        self.work, self.inputs, self.calls, self.result = work, inputs, [], None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "host read during capture"
        result = func(*args, **kwargs or {})
        if func.namespace == "aten":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @contextmanager
    def record_rng_replay(self):
        """Model the generator copies from which the later passes of a real graph draw."""
        saved = []

        def set_initial_rng_state():
            saved.append(torch.get_rng_state())
            torch.set_rng_state(self.initial_rng_state)

        def restore_rng_state():
            torch.set_rng_state(saved.pop())

        self.calls.append((set_initial_rng_state, (), {}, None))
        set_initial_rng_state()
        yield
        self.calls.append((restore_rng_state, (), {}, None))
        restore_rng_state()

    def replay(self):
        self.initial_rng_state = torch.get_rng_state()
        if self.result is None:
            inputs = self.inputs
            with (
                mock.patch.multiple(inputs, is_recording=True, replay=self.record_rng_replay),
                self,
            ):
                self.result = self.work()
            return self.result
        with torch.no_grad():
            for func, args, kwargs, result in self.calls:
                outputs = tree_leaves(func(*args, **kwargs))
                for old, new in zip(tree_leaves(result), outputs, strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)
        return self.result


@contextmanager
def simulate_accelerator():
    """Run the engine's accelerator code path, and its graphs, on CPU tensors."""
    with (
        mock.patch.object(scalars, "is_host", return_value=False),
        mock.patch.object(GraphRecorder, "record", lambda _, *args: MockCUDAGraph(*args).replay),
    ):
        yield


@dataclass(frozen=True)
class Backend:
    platform: str = "cpu"
    is_captured: bool = False
    is_fused: bool = False

    def __str__(self):
        mode = "captured" if self.is_captured else "eager"
        return f"{self.platform}-{mode}-{'fused' if self.is_fused else 'generic'}"

    @property
    def device(self):
        return "cuda" if self.platform == "cuda" else "cpu"

    @contextmanager
    def activate(self):
        if self.platform == "cuda" and not torch.cuda.is_available():
            pytest.skip("requires a GPU")
        if self.platform == "simulated":
            with simulate_accelerator():
                yield self
        else:
            yield self


ACCELERATOR_BACKENDS = [
    Backend(platform, is_captured, is_fused)
    for platform in ("simulated", "cuda" * torch.cuda.is_available())
    for is_captured in (False, True)
    for is_fused in (False, True)
    if platform
]
# tests/engine covers eager steps on the CPU, where CapturedStep records nothing.
BACKENDS = [Backend("cpu", is_captured=True, is_fused=True), *ACCELERATOR_BACKENDS]


def build_default_model(dropout=0.0):
    layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(8, 3))


class Problem:
    """A seeded model, optimizer and loss on one backend. `method` may be None for the base."""

    def __init__(
        self, backend, method, base="momentum", model=build_default_model, clip=None, **options
    ):
        seed_global_rngs(1)
        self.backend, self.call_count, self.clip = backend, 0, clip
        self.model = model().to(backend.device)
        first, *others = self.params = list(self.model.parameters())
        groups = [{"params": [first], "lr": 0.02}, {"params": others}][: len(self.params)]
        self.base = BASE_FACTORIES[base](groups, fused=backend.is_fused or None)
        if getattr(method, "auxiliary_pass_count", 0):
            if backend.is_captured:
                pytest.skip("GradientNoise cannot be captured")
            options |= {"sample": self.sample_inputs, "loss_fn": self.compute_auxiliary_loss}
        self.optimizer = method(self.base, self.model, **options) if method else self.base
        self.step = self.step_eagerly
        if backend.is_captured and method:
            self.step = flatstep.CapturedStep(
                self.optimizer, self.compute_loss, before_update=self.clip_gradients
            )

    def sample_inputs(self):
        return torch.randn(6, 4, device=self.backend.device)

    def compute_auxiliary_loss(self, inputs):
        if inputs.device != self.params[0].device or inputs.dtype == torch.float64:
            inputs = torch.linspace(-1, 1, 24, device=self.params[0].device).view(6, 4)
        return self.model(inputs.to(self.params[0].dtype)).float().square().mean()

    def compute_loss(self, inputs, labels, fault):
        self.call_count += 1
        loss = F.cross_entropy(self.model(inputs).float(), labels)
        # At 0 the square root has a finite value and an infinite derivative.
        penalty = (self.params[-1].float().square().sum() * (fault != GRADIENT_FAULT)).sqrt()
        return loss + 1e-3 * penalty + torch.where(fault == LOSS_FAULT, math.nan, 0)

    def clip_gradients(self):
        if self.clip:
            nn.utils.clip_grad_norm_(self.params, self.clip)

    def step_eagerly(self, *batch):
        closure = flatstep.accumulate(lambda _: self.compute_loss(*batch), [None])
        self.optimizer.zero_grad()
        loss = getattr(self.optimizer, "backward", lambda closure: closure())(closure)
        self.clip_gradients()
        self.optimizer.step()
        return loss

    def create_batch(self, index, fault=NO_FAULT, size=12):
        seed_global_rngs(index)
        dtype = self.params[0].dtype
        batch = torch.randn(size, 4).to(dtype), torch.randint(3, (size,)), torch.tensor(fault)
        return [tensor.to(self.backend.device) for tensor in batch]

    def train(self, step_count, first=0, faults=None):
        for index in range(first, first + step_count):
            self.step(*self.create_batch(index, (faults or {}).get(index, NO_FAULT)))
        return self

    @property
    def warmup_step_count(self):
        """After this many steps, every graph of every method is recorded."""
        return 10 if self.backend.is_captured else 2

    def get_state(self):
        state = {"model": self.model.state_dict(), "base": self.optimizer.state_dict()["state"]}
        return deepcopy(state)
