"""Measures the accuracy that one-pass methods lose to perturbed batch-norm statistics.

    python -m benchmarks.perturbed_statistics [--data fashion-mnist]

Each run is evaluated twice: with the running statistics from training, and with statistics
recomputed at the unperturbed parameters.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import TensorDataset

import flatstep
from benchmarks.tensors import convert_split
from flatstep.experiments.data import load_dataset
from flatstep.experiments.data.normalization import Normalization
from flatstep.experiments.data.splits import subsample_dataset

NUM_STEPS, NUM_SEEDS = 600, 3
OptimizerFactory = Callable[..., flatstep.Method]
METHODS: dict[str, OptimizerFactory] = {
    **{
        f"Gaussian {zeta}": partial(flatstep.PerturbedSGD, noise=flatstep.Gaussian(zeta))
        for zeta in (0, 1, 3, 10)
    },
    **{f"Momentum-SAM {rho}": partial(flatstep.MomentumSAM, rho=rho) for rho in (0.3, 1, 2)},
}


def create_model() -> nn.Module:
    layers = [
        nn.Sequential(nn.Conv2d(c_in, c_out, 3, 2, 1), nn.BatchNorm2d(c_out), nn.ReLU())
        for c_in, c_out in itertools.pairwise([1, 16, 32, 64])
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


@torch.no_grad()
def compute_accuracy(model: nn.Module, test: TensorDataset) -> float:
    inputs, labels = test.tensors
    return 100 * float((model.eval()(inputs).argmax(1) == labels).float().mean())


def train_and_evaluate(
    train: TensorDataset, test: TensorDataset, method: OptimizerFactory, seed: int
) -> tuple[float, float]:
    """Return the test accuracy before and after recomputing the batch-norm statistics."""
    torch.manual_seed(seed)
    model = create_model()
    base = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = method(base, model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, NUM_STEPS)
    batch_indices = torch.randint(len(train), (NUM_STEPS, 128))
    for indices in batch_indices:
        closure = flatstep.accumulate(
            lambda batch: F.cross_entropy(model(batch[0]), batch[1]), [train[indices]]
        )
        optimizer.step(closure)
        scheduler.step()
    original = compute_accuracy(model, test)
    update_bn((train[indices] for indices in batch_indices[:30]), model)
    return original, compute_accuracy(model, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist")
    data = subsample_dataset(load_dataset(parser.parse_args().data), 10_000)
    normalization = Normalization.from_split(data.train)
    train, test = (
        TensorDataset(*convert_split(split, normalization)) for split in data.splits.values()
    )
    print(f"{'':18}original  recomputed")
    for name, method in METHODS.items():
        runs = [train_and_evaluate(train, test, method, seed) for seed in range(NUM_SEEDS)]
        original, recomputed = map(statistics.mean, zip(*runs, strict=True))
        print(f"{name:18}{original:8.2f}  {recomputed:10.2f}", flush=True)


if __name__ == "__main__":
    main()
