"""The operations that run in a sweep's worker process."""

import time
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from joblib import cpu_count

from flatstep.errors import InputError
from flatstep.experiments.config import Settings
from flatstep.experiments.data.builder import DatasetBuilder
from flatstep.experiments.models.factory import hash_user_model
from flatstep.experiments.runtime import DistributedContext, is_accelerator, select_device
from flatstep.experiments.sweeps import interleaving
from flatstep.experiments.sweeps.manifest import DEFINITION_SUFFIX
from flatstep.experiments.sweeps.resources import HostResources, WorkerSlot
from flatstep.experiments.training.results import (
    EpochMetrics,
    RunSummary,
    SelectionSplit,
    summarize_run,
)
from flatstep.experiments.training.run import open_run
from flatstep.experiments.training.run_metadata import compute_architecture_digest
from flatstep.experiments.training.trainer import Trainer

_TRAINING_MEMORY_BYTES = 1 << 30
_MAX_DEVICE_MEMORY_FRACTION = 0.7
_TIMING_SECONDS = 0.5
_CAPTURE_WARMUP_STEPS = 5


class TrialRunner:
    """Runs trials, and caches the dataset between them. `Worker` calls its methods by name."""

    def __init__(self) -> None:
        self._builder, self._interleaver = DatasetBuilder(), interleaving.Interleaver()

    def validate_variants(
        self,
        variants: list[Settings],
        requires_validation_split: bool,
        device_name: str | None,
        stored_checksum: str | None,
    ) -> tuple[str, str, dict[str, str]]:
        """Build each variant. Return the data checksum, model name and model digests."""
        digests, device = {}, select_device(device_name)
        for settings in variants:
            prepared = self._builder.prepare_dataset(settings, device, stored_checksum)
            name, class_count = str(prepared.settings.model), len(prepared.data.classes)
            key = f"{name} at {settings.image_size}"  # stored in sweep.json
            trainer = Trainer(prepared, DistributedContext(device))
            digests[key] = compute_architecture_digest(trainer.model)
            if definition := hash_user_model(name, prepared.input_shape, class_count):
                digests[key + DEFINITION_SUFFIX] = definition
        if requires_validation_split and prepared.data.validation is None:
            raise InputError("--validation must be above 0: a sweep selects on validation data.")
        return prepared.checksum, name, digests

    def detect_resources(self, device_name: str | None) -> HostResources:
        """Return this machine's devices, core count and memory limit on the number of workers.

        Call it after `validate_variants`, so that a worker's measured memory includes the dataset.
        """
        device = select_device(device_name)
        devices = [str(device)]
        if is_accelerator(device) and device.index is None:
            devices = [f"{device.type}:{i}" for i in range(torch.accelerator.device_count())]
        core_count = min(torch.get_num_threads(), cpu_count())  # joblib respects cgroup quotas
        memory = psutil.Process().memory_info()
        mapped_bytes = getattr(memory, "shared", 0)  # such as the image cache, on Linux
        worker_bytes = memory.rss - mapped_bytes + _TRAINING_MEMORY_BYTES
        return HostResources(devices, core_count, psutil.virtual_memory().available // worker_bytes)

    def run_trial(
        self,
        slot: WorkerSlot,
        settings: Settings,
        out: Path,
        pause_epoch: int | None,
        split: SelectionSplit,
        checksum: str,
    ) -> Generator[None, None, RunSummary]:
        """Train in `out` until the run ends, or until it has completed `pause_epoch` epochs.

        The generator yields after each step, so that other runs can be interleaved with it.
        """
        context = _activate_slot(slot)

        def iter_steps() -> Generator[None, None, RunSummary]:
            prepared = self._builder.prepare_dataset(settings, context.device, checksum)
            history = []
            with open_run(prepared, out, context) as run:
                for event in run.iter_events():
                    if isinstance(event, EpochMetrics):
                        history.append(event)
                    if len(history) == pause_epoch:
                        run.save_checkpoint()
                        return summarize_run(history, "unfinished", split)
                    yield
                return summarize_run(history, run.finalize_run().status, split)

        steps = iter_steps()
        return (
            self._interleaver.isolate_steps(steps, context.device) if slot.run_count > 1 else steps
        )

    def select_run_count(self, slot: WorkerSlot, settings: Settings) -> int:
        """Return how many runs with `settings` to interleave, at most that of `slot`."""
        device = torch.device(slot.device)
        if device.type != "cuda" or not settings.capture:  # otherwise the host is the bottleneck
            return 1
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        usable_bytes = _MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        return interleaving.select_run_count(
            lambda count: self.estimate_epoch_seconds(slot._replace(run_count=count), settings),
            lambda: min(slot.run_count, int(usable_bytes / torch.cuda.max_memory_reserved(device))),
        )

    def estimate_epoch_seconds(self, slot: WorkerSlot, settings: Settings) -> float:
        """Extrapolate the time in which all runs of `slot` complete one epoch, from a few steps."""
        context = _activate_slot(slot)
        settings = replace(settings, auto=False, lr=1e-9)  # prevents divergence
        prepared, trainers = self._builder.prepare_dataset(settings, context.device), []

        def iter_steps() -> Generator[None]:
            trainers.append(trainer := Trainer(prepared, context))
            while True:
                yield from (None for _ in trainer.iter_steps())

        isolate = self._interleaver.isolate_steps
        runs = [isolate(iter_steps(), context.device) for _ in range(slot.run_count)]

        def run_steps(count: int) -> float:
            for run in runs * count:
                next(run)
            if is_accelerator(context.device):
                torch.accelerator.synchronize()
            return time.perf_counter()

        start_time = end_time = run_steps(_CAPTURE_WARMUP_STEPS if settings.capture else 2)
        step_count = 0
        while end_time < start_time + _TIMING_SECONDS:  # doubling amortizes the synchronization
            end_time = run_steps(count := max(1, step_count))
            step_count += count
        trainers[-1].evaluate_model()
        evaluation_seconds = (time.perf_counter() - end_time) * slot.run_count
        step_seconds = (end_time - start_time) / step_count
        return step_seconds * len(trainers[-1].loader.batch_slices) + evaluation_seconds


def _activate_slot(slot: WorkerSlot) -> DistributedContext:
    """Set the thread count and the current device of this process."""
    torch.set_num_threads(slot.thread_count)
    if is_accelerator(device := torch.device(slot.device)):
        torch.accelerator.set_device_index(device.index)
    return DistributedContext(device)
