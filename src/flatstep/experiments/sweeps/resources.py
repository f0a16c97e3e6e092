"""The storage, devices and worker count of a sweep."""

from dataclasses import dataclass, field
from typing import NamedTuple

from flatstep.errors import InputError

_MAX_WORKERS = 1024
MAX_INTERLEAVED_RUNS = 16


@dataclass(frozen=True)
class Resources:
    """The resources that the user requests for a sweep.

    Args:
        storage: A PostgreSQL URL, to share the sweep with other machines that run this command.
            The default is an SQLite file in the sweep directory.
        workers: The number of worker processes. The default is one per accelerator or CPU core.
        interleave: The number of runs that each worker interleaves. With --capture on CUDA, the
            default follows from measured throughput and free memory; otherwise it is 1.
        device: A torch device, such as cpu or cuda:1. The default is all available accelerators,
            otherwise the CPU.
    """

    storage: str | None = field(default=None, repr=False)
    workers: int | None = None
    device: str | None = None
    interleave: int | None = None

    def __post_init__(self) -> None:
        for name, limit in {"workers": _MAX_WORKERS, "interleave": MAX_INTERLEAVED_RUNS}.items():
            if (value := getattr(self, name)) is not None and not 1 <= value <= limit:
                raise InputError(f"--{name} must be from 1 to {limit}, not {value}.")


class WorkerSlot(NamedTuple):
    """The device of one worker process, and its numbers of CPU threads and interleaved runs."""

    device: str
    thread_count: int
    run_count: int = 1


class HostResources(NamedTuple):
    """The resources that are available on this machine."""

    devices: list[str]
    core_count: int
    max_workers_by_memory: int

    def allocate_slots(self, worker_count: int | None, run_count: int) -> list[WorkerSlot]:
        """Assign devices round-robin. The default is one worker per accelerator or CPU core."""
        default = self.core_count if self.devices == ["cpu"] else len(self.devices)
        count = max(1, min(worker_count or min(default, self.max_workers_by_memory), run_count))
        threads = max(1, self.core_count // count)
        return [WorkerSlot(self.devices[i % len(self.devices)], threads) for i in range(count)]
