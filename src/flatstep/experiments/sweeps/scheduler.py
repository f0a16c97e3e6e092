"""Assignment of a sweep's jobs to the workers of this machine."""

import logging
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from flatstep.errors import InputError, RunsFailedError
from flatstep.experiments.sweeps.resources import WorkerSlot
from flatstep.experiments.sweeps.spec import format_values
from flatstep.experiments.sweeps.storage import STORAGE_LOCK_NAME, LockManager, LockUnavailableError
from flatstep.experiments.sweeps.study_manager import Job, StudyManager
from flatstep.experiments.sweeps.worker import (
    Worker,
    WorkerDiedError,
    start_workers,
    wait_for_workers,
)
from flatstep.experiments.training.results import RunSummary

_POLL_INTERVAL_SECONDS = 1.0
_MAX_WORKER_RESTARTS = 2  # per job
_logger = logging.getLogger(__name__)


class _Assignment(NamedTuple):
    manager: StudyManager
    job: Job
    run_lock: ExitStack


class Scheduler:
    """Distributes jobs to workers. Locks coordinate it with other processes of the same sweep."""

    def __init__(
        self, managers: list[StudyManager], locks: LockManager, slots: dict[Worker, WorkerSlot]
    ) -> None:
        self._managers, self._locks, self._worker_slots = managers, locks, slots
        self._assignments: dict[Worker, _Assignment] = {}
        self._crash_counts: Counter[str] = Counter()
        self._failures: dict[str, str] = {}
        self._has_external_jobs = False  # whether another process holds the lock of a run

    def run_jobs(self) -> None:
        """Run until no process has jobs left, then raise RunsFailedError if any job failed."""
        try:
            while self._assign_jobs():
                for worker in wait_for_workers(self._assignments, _POLL_INTERVAL_SECONDS):
                    self._collect_result(worker)
        finally:
            for worker, assignment in self._assignments.items():
                worker.close()  # the worker must stop before another process can lock its run
                assignment.run_lock.close()
        with self._locks.acquire_lock(STORAGE_LOCK_NAME):
            for manager in self._managers:
                manager.save_manifest()
        if self._failures:
            raise RunsFailedError(
                f"{len(self._failures)} of the runs failed. Repeat the command to retry them, or "
                "remove their values from the plan. "
                f"The first failure was {next(iter(self._failures.values()))}"
            )

    def _assign_jobs(self) -> bool:
        """Submit a job to each idle worker, and return whether any process is running a job."""
        for worker, slot in self._worker_slots.items():
            if worker in self._assignments:
                continue
            with self._locks.acquire_lock(STORAGE_LOCK_NAME):
                if (assignment := self._claim_job()) is None:
                    break
                manager, job, _ = self._assignments[worker] = assignment
                arguments = (
                    job.settings,
                    job.directory,
                    job.pause_epoch,
                    manager.spec.selection_split,
                    manager.data_checksum,
                )
                worker.submit_call("run_trial", slot, *arguments)
                manager.save_manifest()
        return bool(self._assignments) or self._has_external_jobs

    def _claim_job(self) -> _Assignment | None:
        self._has_external_jobs = False
        active_directories = {assignment.job.directory for assignment in self._assignments.values()}
        for manager in self._managers:
            for job in () if manager.is_complete else manager.iter_jobs():
                if job.trial_key in self._failures or job.directory in active_directories:
                    continue
                run_lock = ExitStack()
                try:
                    # Lock the run, not the trial: two trials can sample the same values.
                    run_lock.enter_context(self._locks.acquire_lock(job.run_key, blocking=False))
                except LockUnavailableError:
                    self._has_external_jobs = True
                else:
                    return _Assignment(manager, job, run_lock)
        return None

    def _collect_result(self, worker: Worker) -> None:
        manager, job, _ = self._assignments[worker]
        label = f"{manager.spec.name} ({format_values(job.values | {'seed': job.settings.seed})})"
        try:
            summary: RunSummary = worker.receive_result()
        except (InputError, OSError) as error:
            if has_crashed := isinstance(error, WorkerDiedError):
                self._crash_counts[job.trial_key] += 1
                worker.close()
                # Each replacement has its own process, so that only the faulty run crashes again.
                self._worker_slots[start_workers()[0]] = self._worker_slots.pop(worker)
            if not has_crashed or self._crash_counts[job.trial_key] > _MAX_WORKER_RESTARTS:
                self._failures[job.trial_key] = f"{label}: {error}"
            _logger.info("%s: %s", label, str(error).splitlines()[-1])
        else:
            with self._locks.acquire_lock(STORAGE_LOCK_NAME):
                manager.record_result(job, summary)
                manager.save_manifest()
            _logger.info("%s: %s", label, _format_summary(summary, manager.spec.selection_split))
        self._assignments.pop(worker).run_lock.close()


def _format_summary(summary: RunSummary, split: str) -> str:
    if summary.status == "diverged":
        return f"diverged in epoch {summary.epochs + 1}"
    accuracy = getattr(summary, f"{split}_accuracy")
    prefix = "" if accuracy is None else f"{split} {accuracy:.2f}% "
    return f"{prefix}after epoch {summary.epochs}" + ", paused" * (summary.status == "unfinished")
