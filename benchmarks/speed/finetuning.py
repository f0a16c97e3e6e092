"""Fine-tuning of timm's ResNet-18 on JPEG files at batch 32: `flatstep train` and a script."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
from pytorch_optimizer import SAM
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.speed import photos
from benchmarks.speed.timing import TableRows
from benchmarks.speed.training import BASELINE, TUNED_BASELINE, compare_in_processes, iter_sam_steps
from flatstep import Settings
from flatstep.experiments import runtime
from flatstep.experiments.allocator import configure_allocator
from flatstep.experiments.data.builder import DatasetBuilder
from flatstep.experiments.training.trainer import Trainer

MODEL, BATCH_SIZE, IMAGE_COUNT = "resnet18.a1_in1k", 32, 640


def iter_steps(name: str, source: str) -> Iterator[object]:
    device = runtime.select_device(None)
    if name.startswith("flatstep"):
        configure_allocator()  # as the command does
        settings = Settings(data=source, model=f"timm/{MODEL}", batch_size=BATCH_SIZE, validation=0)
        prepared = DatasetBuilder().prepare_dataset(settings, device)
        trainer = Trainer(prepared, runtime.DistributedContext(device))
        return itertools.chain.from_iterable(map(trainer.iter_steps, itertools.repeat(0)))
    model = timm.create_model(MODEL, pretrained=True, num_classes=photos.CLASS_COUNT)
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    # On the CPU, data loader workers would compete with the passes for cores.
    workers = 0 if device.type == "cpu" else 8
    dataset = datasets.ImageFolder(source, transform)
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers)
    return iter_sam_steps(
        model, lambda: SAM(model.parameters(), torch.optim.AdamW, lr=3e-4), loader, name != BASELINE
    )


def run_benchmark() -> TableRows:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FLATSTEP_CACHE"] = f"{directory}/cache"
        source = str(photos.write_photos(Path(directory, "photos"), IMAGE_COUNT))
        names = [BASELINE, TUNED_BASELINE, "flatstep train"]
        step_count = 40 if torch.cuda.is_available() else 1
        benchmark = compare_in_processes(iter_steps, names, source, step_count)
        del os.environ["FLATSTEP_CACHE"]
    for name in names:
        yield {
            "implementation": name,
            "images per second": round(BATCH_SIZE / benchmark.get_median_seconds(name), 1),
            "speedup": benchmark.compute_ratio(BASELINE, name),
        }
