"""The Optuna studies of one method: a tuning study, and a study that reruns its best trial."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import optuna
from msgspec.structs import replace
from optuna.samplers import TPESampler
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from flatstep.experiments.config import Settings
from flatstep.experiments.sweeps import pruning
from flatstep.experiments.sweeps.manifest import SweepManifest, Trial, write_manifest
from flatstep.experiments.sweeps.spec import Axis, AxisValues, compute_digest
from flatstep.experiments.text import sanitize_text
from flatstep.experiments.training.results import RunSummary


@dataclass(frozen=True)
class Job:
    """A trial that is ready to start or resume.

    Attributes:
        trial_key: Identifies the trial across all processes that share the storage.
        run_key: Identifies the run across those processes. Equal settings share one run.
        pause_epoch: The epoch after which the run pauses for pruning, or None.
    """

    trial_key: str
    run_key: str
    settings: Settings
    values: AxisValues
    directory: Path
    pause_epoch: int | None
    trial: optuna.Trial


class StudyManager:
    """Creates the jobs of one method and records their results.

    Every operation is safe to repeat after the process is killed. The caller must hold the
    storage lock.

    Args:
        empty_manifest: The method's manifest, without trials.
        out: The sweep directory.
        storage: The Optuna storage.
        is_local: Whether `storage` is the SQLite file in `out`, which contains no other sweep.
    """

    def __init__(
        self, empty_manifest: SweepManifest, out: Path, storage: RDBStorage, *, is_local: bool
    ) -> None:
        self.spec = spec = empty_manifest.entry
        self.directory, self.is_complete = out / spec.directory_name, False
        self.data_checksum = empty_manifest.data
        self._empty_manifest, self._storage = empty_manifest, storage
        # The study name omits the rerun seeds and, without pruning, the trial count, so that
        # increasing either one continues the same study.
        identity = msgspec.to_builtins(spec)
        data = {"data": (empty_manifest.data, empty_manifest.architectures)}
        identity["fixed"] = sorted((spec.fixed_settings | data).items())
        identity |= {"seeds": spec.seeds[:1], "trials": spec.trial_count * spec.prune}
        namespace = "" if is_local else f"{sanitize_text(out.resolve().name)[:100]}/"
        self._prefix = f"{namespace}{spec.directory_name}/"
        if is_local and not self.directory.exists():  # deleting the directory resets the method
            for name in optuna.get_all_study_names(storage):
                if name.startswith(self._prefix):
                    optuna.delete_study(study_name=name, storage=storage)
        self._tuning_study = self._open_study(self._prefix + compute_digest(identity))
        self._rerun_study: optuna.Study | None = None

    def iter_jobs(self) -> Iterator[Job]:
        """Yield the runnable jobs, started ones first. Claiming a job invalidates the iterator."""
        spec, seeds = self.spec, self.spec.seeds[1:]
        points = spec.grid_points or [{}] * spec.trial_count
        yield from self._iter_study_jobs(self._tuning_study, spec.axes, points)
        manifest = self.build_manifest()
        if manifest.winner and (study := self._get_rerun_study(manifest)):
            points = [{"seed": seed} for seed in seeds]
            yield from self._iter_study_jobs(study, {"seed": seeds}, points, manifest.winner.values)
            self.is_complete = all(trial.state.is_finished() for trial in _get_trials(study))
        else:
            self.is_complete = manifest.is_tuning_complete

    def record_result(self, job: Job, summary: RunSummary) -> None:
        """Store `summary`, and complete the trial unless it is paused."""
        job.trial.set_user_attr("score", msgspec.to_builtins(summary))
        if summary.status == "unfinished":
            job.trial.report(summary.objective_value, self._get_rung_index(job.trial))
        else:
            job.trial.study.tell(job.trial, summary.objective_value)

    def build_manifest(self) -> SweepManifest:
        """Return the current state of the studies."""
        started = filter(self._has_all_params, _get_trials(self._tuning_study))
        manifest = replace(self._empty_manifest, trials=[self._convert_trial(t) for t in started])
        if (best_trial := manifest.winner) and (study := self._get_rerun_study(manifest)):
            reruns = [
                self._convert_trial(t, best_trial.values) for t in _get_trials(study) if t.params
            ]
            return replace(manifest, reruns=reruns)
        return manifest

    def save_manifest(self) -> None:
        """Write the current state of the studies to sweep.json."""
        write_manifest(self.directory, self.build_manifest())

    def _iter_study_jobs(
        self,
        study: optuna.Study,
        axes: dict[str, Axis],
        points: list[AxisValues],
        best_values: AxisValues | None = None,
    ) -> Iterator[Job]:
        """Yield the jobs of `study`.

        Args:
            study: The tuning study or the rerun study.
            axes: The search space of `study`.
            points: The values of each trial. An empty item is sampled from `axes`.
            best_values: The best trial's values in the rerun study; None in the tuning study.
        """
        trials = _get_trials(study)
        all_started = len(trials) >= len(points) and all(map(self._has_all_params, trials))
        for frozen in trials:
            if frozen.state != TrialState.RUNNING:
                continue
            trial, is_paused = optuna.Trial(study, frozen._trial_id), frozen.intermediate_values
            if not is_paused or (all_started and pruning.should_resume_trial(frozen, trials)):
                yield self._create_job(trial, axes, best_values)
            elif all_started and trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
        waiting_count = sum(trial.state == TrialState.WAITING for trial in trials)
        for index in range(len(trials) - waiting_count, len(points)):
            if index >= len(trials) and points[index]:
                study.enqueue_trial(points[index])
            yield self._create_job(study.ask(), axes, best_values)

    def _create_job(
        self, trial: optuna.Trial, axes: dict[str, Axis], best_values: AxisValues | None
    ) -> Job:
        spec, study = self.spec, trial.study
        # Seed per trial. With one seed per study, all processes would sample the same values.
        study.sampler = TPESampler(seed=int(compute_digest([spec.seeds[0], trial.number]), 16))
        sampled = {name: _suggest_value(trial, name, axis) for name, axis in axes.items()}
        seed, values = sampled.pop("seed", spec.seeds[0]), best_values or sampled
        settings, pause_epoch = spec.build_settings(values, seed), None
        rung_index = self._get_rung_index(trial)
        if spec.prune and best_values is None and rung_index < len(pruning.RUNGS):
            epoch_count = settings.with_defaults().epochs or 0
            pause_epoch = max(1, int(pruning.RUNGS[rung_index].epoch_fraction * epoch_count))
        run_name = spec.get_run_name(values, seed)
        keys = f"{study.study_name}/{trial.number}", self._prefix + run_name
        return Job(*keys, settings, values, self.directory / run_name, pause_epoch, trial)

    def _convert_trial(self, trial: FrozenTrial, best_values: AxisValues | None = None) -> Trial:
        values = {name: (trial.params | (best_values or {}))[name] for name in self.spec.axes}
        seed = trial.params.get("seed", self.spec.seeds[0])
        stored = trial.user_attrs.get("score")
        if stored and trial.state != TrialState.COMPLETE:
            stored = stored | {
                "status": "pruned" if trial.state == TrialState.PRUNED else "unfinished"
            }
        summary = msgspec.convert(stored, RunSummary) if stored else None
        return Trial(values, seed, self.spec.get_run_name(values, seed), summary)

    def _has_all_params(self, trial: FrozenTrial) -> bool:
        return trial.params.keys() >= self.spec.axes.keys()

    def _get_rung_index(self, trial: optuna.Trial) -> int:
        return len(self._storage.get_trial(trial._trial_id).intermediate_values)

    def _get_rerun_study(self, manifest: SweepManifest) -> optuna.Study | None:
        """Return the rerun study, or None if tuning is incomplete or there is only one seed."""
        if not (manifest.is_tuning_complete and manifest.winner and len(self.spec.seeds) > 1):
            return None
        if self._rerun_study is None:
            digest = compute_digest([manifest.winner.run, self.spec.seeds])
            self._rerun_study = self._open_study(f"{self._tuning_study.study_name}/{digest}")
        return self._rerun_study

    def _open_study(self, name: str) -> optuna.Study:
        return optuna.create_study(
            storage=self._storage,
            study_name=name,
            direction="maximize",
            pruner=pruning.RungPruner(),
            load_if_exists=True,
        )


def _get_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False)


def _suggest_value(trial: optuna.Trial, name: str, axis: Axis) -> Any:
    if isinstance(axis, list):
        return trial.suggest_categorical(name, axis)
    if isinstance(axis.low, int):
        return trial.suggest_int(name, axis.low, int(axis.high), log=axis.log)
    return trial.suggest_float(name, axis.low, axis.high, log=axis.log)
