"""Compares settings for the standard recipe on a reduced CIFAR-10, by validation accuracy.

    python -m benchmarks.recipe_search [--data cifar10] [--out recipe-search]

ResNet-20 trains for 50 epochs on 5,000 images of 16 pixels. The validation images are from the
training split, and no test image is used.
"""

import argparse
from pathlib import Path

import numpy as np

import flatstep
from flatstep.experiments.data import load_dataset
from flatstep.experiments.training.run_directory import RunDirectory

SPLIT_SIZES = {"train": 5000, "val": 4000, "test": 100}
CANDIDATES = {
    "rho 0.15": {"lr": 0.15, "rho": 0.15, "h1": 1},
    "rho 0.5, h1 3": {"lr": 0.3, "rho": 0.5, "h1": 3},
    "rho 0.4": {"lr": 0.15, "rho": 0.4, "h1": 1},
    "rho 0.05": {"lr": 0.15, "rho": 0.05, "h1": 1},
    "plain recipe": {"recipe": "plain"},
    "SGD": {"method": "sgd"},
}


def write_reduced_dataset(source: str, path: Path) -> None:
    train = load_dataset(source).train
    indices, arrays = np.random.default_rng(0).permutation(len(train)), {}
    for name, size in SPLIT_SIZES.items():
        split, indices = train.select_examples(indices[:size]), indices[size:]
        pooled = split.inputs.reshape(size, 16, 2, 16, 2, 3).mean((2, 4))
        arrays |= {f"x_{name}": pooled.round().astype(np.uint8), f"y_{name}": split.labels}
    np.savez(path, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--out", type=Path, default=Path("recipe-search"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    write_reduced_dataset(arguments.data, data := arguments.out / "data.npz")
    plan = {"data": str(data), "recipe": "standard", "method": "cssam-loss", "epochs": 50}
    for manifest in flatstep.sweep(plan | {"repeats": 1, "methods": CANDIDATES}, arguments.out):
        directory = arguments.out / manifest.entry.directory_name / manifest.trials[0].run
        last = RunDirectory(directory).read_history()[-1]
        print(
            f"{manifest.entry.name}: validation {last.validation_accuracy:.1f}%, "
            f"loss {last.validation_loss:.2f}, training {last.train_accuracy:.1f}%"
        )


if __name__ == "__main__":
    main()
