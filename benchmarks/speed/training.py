"""Steps of ResNet-20 on CIFAR-10 at batch 128: `flatstep train` and a baseline loop."""

import itertools
import multiprocessing
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from pytorch_optimizer import SAM
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.speed.timing import InterleavedBenchmark, TableRows, measure_seconds
from flatstep import Settings
from flatstep.experiments import runtime
from flatstep.experiments.allocator import configure_allocator
from flatstep.experiments.data import load_dataset
from flatstep.experiments.data.builder import PreparedDataset
from flatstep.experiments.data.dataset import Dataset, Split
from flatstep.experiments.data.normalization import Normalization
from flatstep.experiments.models.networks import build_cifar_resnet
from flatstep.experiments.training.trainer import Trainer

BATCH_SIZE = 128
BASELINE = "baseline"
TUNED_BASELINE = "baseline with flatstep's precision, memory format and model"

StepFactory = Callable[[str, str], Iterator[object]]
"""Maps an implementation's name and the data source to its endless training steps."""


class PerImageTransforms(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """The equivalent of torchvision's RandomCrop, RandomHorizontalFlip, ToTensor and Normalize."""

    def __init__(self, split: Split) -> None:
        self.split, self.inputs = split, split.inputs
        normalization = Normalization.from_split(split)
        self.mean = torch.tensor(normalization.mean).view(3, 1, 1) / 255
        self.std = torch.tensor(normalization.std).view(3, 1, 1) / 255

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        left, top = random.randint(0, 8), random.randint(0, 8)
        image = ImageOps.expand(Image.fromarray(self.inputs[index]), 4)
        image = image.crop((left, top, left + 32, top + 32))
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float() / 255
        return (pixels - self.mean) / self.std, int(self.split.labels[index])


class BaselineShortcut(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, x.shape[1] // 2, x.shape[1] // 2))


def build_baseline_resnet20(class_count: int) -> nn.Module:
    """Build ResNet-20 with NCHW equivalents of the two modules that require channels-last."""
    *layers, _, head = build_cifar_resnet(20, 3, class_count).children()
    for block in layers[1:]:
        if not isinstance(block.shortcut, nn.Identity):
            block.shortcut = BaselineShortcut()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def iter_sam_steps(
    model: nn.Module, build_optimizer: Callable[[], SAM], loader: DataLoader, is_tuned: bool
) -> Iterator[None]:
    """Train with pytorch_optimizer. A tuned loop has flatstep's precision and memory format."""
    device = runtime.select_device(None)
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    use_bf16 = is_tuned and runtime.get_native_precision(device) == "bf16"
    model.to(device, memory_format=memory_format)
    optimizer = build_optimizer()
    for inputs, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        inputs, labels = inputs.to(device, memory_format=memory_format), labels.to(device)
        for step_function in (optimizer.first_step, optimizer.second_step):
            with torch.autocast(device.type, torch.bfloat16, use_bf16):
                loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            step_function(zero_grad=True)
        yield


def iter_steps(name: str, source: str) -> Iterator[object]:
    data, device = load_cifar10(source), runtime.select_device(None)
    if name.startswith("flatstep"):
        configure_allocator()  # as the command does
        settings = Settings(model="resnet20", rho=3, lr=3, epochs=200, capture="--capture" in name)
        precision = runtime.get_native_precision(device)
        settings = settings.with_defaults(augment="crop-flip", precision=precision)
        prepared = PreparedDataset(settings, data, "", Normalization.from_split(data.train))
        trainer = Trainer(prepared, runtime.DistributedContext(device))
        return itertools.chain.from_iterable(map(trainer.iter_steps, itertools.repeat(0)))
    is_tuned, class_count = name != BASELINE, len(data.classes)
    model = (
        build_cifar_resnet(20, 3, class_count) if is_tuned else build_baseline_resnet20(class_count)
    )
    # On the CPU, data loader workers would compete with the passes for cores.
    workers = 0 if device.type == "cpu" else 8
    loader = DataLoader(
        PerImageTransforms(data.train), BATCH_SIZE, shuffle=True, num_workers=workers
    )
    return iter_sam_steps(
        model, lambda: SAM(model.parameters(), torch.optim.SGD, rho=0.05, lr=0.1), loader, is_tuned
    )


def load_cifar10(source: str) -> Dataset:
    """Load `source`. "synthetic" gives random images with the shape of CIFAR-10's."""
    if source != "synthetic":
        return load_dataset(source)
    rng = np.random.default_rng(0)
    train, test = (
        Split(rng.integers(256, size=(count, 32, 32, 3), dtype="u1"), np.arange(count) % 10)
        for count in (50_000, 10_000)
    )
    return Dataset(classes=list("0123456789"), train=train, test=test)


@cache
def get_step_iterator(factory: StepFactory, name: str, source: str) -> Iterator[object]:
    return factory(name, source)


def measure_step_seconds(factory: StepFactory, name: str, source: str, count: int) -> float:
    steps = get_step_iterator(factory, name, source)
    next(steps)  # warms up the thread pool and the caches
    return measure_seconds(partial(next, steps), count)


def compare_in_processes(
    factory: StepFactory, names: list[str], source: str, step_count: int
) -> InterleavedBenchmark:
    """Run each implementation in its own process, which isolates process-wide settings."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}

        def measure_in_worker(name: str) -> float:
            call = pools[name].submit(measure_step_seconds, factory, name, source, step_count)
            return call.result()

        implementations = {name: partial(measure_in_worker, name) for name in names}
        return InterleavedBenchmark(implementations, round_count=7, warmup_count=1)


def run_benchmark(cifar10: str) -> TableRows:
    has_gpu = torch.cuda.is_available()
    names = [BASELINE, TUNED_BASELINE, "flatstep train"] + ["flatstep train --capture"] * has_gpu
    benchmark = compare_in_processes(iter_steps, names, cifar10, 100 if has_gpu else 4)
    for name in names:
        yield {
            "implementation": name,
            "ms per step": benchmark.get_median_ms(name),
            "speedup": benchmark.compute_ratio(BASELINE, name),
            "minutes for 200 epochs' steps": round(
                200 * 391 * benchmark.get_median_ms(name) / 60_000, 1
            ),
        }
