import os
import re
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from support.files import generate_pixels
from support.fixtures import assert_identical
from support.runs import run_until_second_epoch
from torch import nn

from flatstep import Settings, train
from flatstep.experiments.models import factory, fused_batch_norm


@pytest.mark.parametrize("with_shortcut", [False, True])
@pytest.mark.parametrize("shape", [(12, 16, 8, 8), (32, 32, 2, 6), (2, 64, 8, 8)])
def test_fused_kernel_matches_float64_reference(shape, with_shortcut):
    assert fused_batch_norm.can_compile()
    norm = nn.BatchNorm2d(shape[1])
    for values in norm.parameters():
        nn.init.normal_(values)
    x, shortcut, grad_output = (2 + torch.randn(3, *shape)).bfloat16()

    def run_forward_backward(norm, dtype, layer):
        inputs = [
            t.to(dtype, copy=True).requires_grad_() for t in (x, shortcut)[: 1 + with_shortcut]
        ]
        out = layer(norm, inputs[0], inputs[1] if with_shortcut else None)
        out.backward(grad_output.to(dtype))
        images = [out, *(tensor.grad for tensor in inputs)]
        vectors = [norm.weight.grad, norm.bias.grad, *norm.buffers()]
        return [[tensor.double() for tensor in group] for group in (images, vectors)]

    def apply_reference(norm, x, shortcut):
        return (norm(x) + (0 if shortcut is None else shortcut)).relu()

    expected = run_forward_backward(deepcopy(norm).double(), torch.float64, apply_reference)
    images, vectors = run_forward_backward(
        norm, torch.bfloat16, fused_batch_norm.apply_batch_norm_relu
    )
    torch.testing.assert_close(images, expected[0], rtol=2**-8, atol=1e-4)
    torch.testing.assert_close(vectors, expected[1], rtol=1e-4, atol=1e-3)


def test_only_long_run_uses_fused_kernel_and_resumes_exactly(monkeypatch):
    np.savez("data.npz", x=generate_pixels(60, 16, 16, 3), y=np.arange(60) % 2)
    settings = Settings(data="data.npz", epochs=2, batch_size=16, precision="bf16", lr=0.1)
    calls, original = [], fused_batch_norm.apply_batch_norm_relu
    monkeypatch.setattr(
        fused_batch_norm,
        "apply_batch_norm_relu",
        lambda *arguments: calls.append(1) or original(*arguments),
    )
    unfused = train(settings, "unfused", device="cpu")
    assert not calls
    monkeypatch.setattr(factory, "_MIN_PIXELS_FOR_FUSION", 0)
    fused = train(settings, "fused", device="cpu")
    assert len(calls) >= 12 * fused.gradient_evaluations
    assert fused.history[0].train_loss == pytest.approx(unfused.history[0].train_loss, rel=0.05)

    run_until_second_epoch(settings, "resumed", device="cpu")
    torch.compiler.reset()
    train(settings, "resumed", device="cpu")
    assert_identical(*(torch.load(f"{run}/weights.pt") for run in ("resumed", "fused")))


def test_missing_compiler_disables_fused_kernel(tmp_path):
    code = f"from {fused_batch_norm.__name__} import can_compile; assert can_compile() is False"
    environment = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", code]
    stderr = subprocess.run(
        command, env=os.environ | environment, capture_output=True, check=True
    ).stderr
    assert re.search(b"unfused layers: .*no-such-compiler", stderr)
