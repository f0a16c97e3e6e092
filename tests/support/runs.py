"""Interruption of a training run, and loading of its weights."""

from pathlib import Path

import pytest
import torch

from flatstep import train


class StopError(Exception):
    pass


def run_until_step(settings, out, step_count, device=None):
    def raise_at_step(progress):
        if progress.steps_done == step_count:
            raise StopError

    with pytest.raises(StopError):
        train(settings, out, device=device, on_step=raise_at_step)


def run_until_second_epoch(settings, out, device=None):
    def interrupt_second_epoch(progress):
        if progress.latest:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(settings, out, device=device, on_step=interrupt_second_epoch)


def load_weights(directory, name="weights.pt"):
    return torch.load(Path(directory, name), weights_only=True)
