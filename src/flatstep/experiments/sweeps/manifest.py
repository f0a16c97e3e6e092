"""sweep.json: a snapshot of one method's Optuna studies, which reports read."""

import logging
from pathlib import Path

import msgspec

from flatstep.errors import InputError
from flatstep.experiments.config import Settings, format_differences
from flatstep.experiments.serialization import read_json, write_json
from flatstep.experiments.sweeps.spec import AxisValues, SweepSpec
from flatstep.experiments.training.results import RunSummary

FORMAT_VERSION = 1
MANIFEST_FILENAME = "sweep.json"
DEFINITION_SUFFIX = ", definition"
_logger = logging.getLogger(__name__)


class Trial(msgspec.Struct, frozen=True):
    """One run of a sweep.

    Attributes:
        values: The value of each tuned setting.
        seed: The seed of the run.
        run: The name of the run directory, relative to the manifest's directory.
        score: The run's metrics, or None if it has not reported any.
    """

    values: AxisValues
    seed: int
    run: str
    score: RunSummary | None

    @property
    def summary(self) -> RunSummary:
        """`score`, or an empty summary with the status "unfinished"."""
        return self.score or RunSummary("unfinished")


class SweepManifest(msgspec.Struct, frozen=True):
    """The search space and the trials of one method. The field names are the keys in sweep.json.

    Attributes:
        entry: The search space.
        data: The checksum of the dataset.
        model: The model name.
        architectures: The architecture digest of each model in the search space, and for a user's
            model the digest of its definition, under the same key with `DEFINITION_SUFFIX`.
        trials: The tuning runs, on the first seed.
        reruns: The runs of the best trial's settings on the other seeds.
    """

    entry: SweepSpec
    data: str
    model: str
    architectures: dict[str, str]
    trials: list[Trial]
    reruns: list[Trial]

    @property
    def ended_trial_count(self) -> int:
        """The number of tuning trials that have finished, diverged or been pruned."""
        return sum(trial.summary.status != "unfinished" for trial in self.trials)

    @property
    def is_tuning_complete(self) -> bool:
        """Whether all tuning trials have ended."""
        return self.ended_trial_count >= self.entry.trial_count

    @property
    def winner(self) -> Trial | None:
        """The best trial: the finished one with the highest objective value, or None."""
        finished = [trial for trial in self.trials if trial.summary.status == "finished"]
        return max(finished, key=lambda trial: trial.summary.objective_value, default=None)

    def archive_previous(self, directory: Path) -> None:
        """Rename the manifest in `directory` to sweep-DIGEST.json if its search space differs."""
        path = directory / MANIFEST_FILENAME
        if path.exists() and (previous := read_manifest(path).entry) != self.entry:
            path.replace(directory / f"sweep-{previous.compute_archive_digest()}.json")

    def load_previous(self, directory: Path) -> list["SweepManifest"]:
        """Return the archived manifests, except those whose runs another manifest includes."""
        archived = list(map(read_manifest, sorted(directory.glob("sweep-*.json"))))
        retained = [self]
        for manifest in sorted(archived, key=lambda m: -len(m.trials + m.reruns)):
            runs = {trial.run for trial in manifest.trials if trial.score}
            if not any(runs <= {trial.run for trial in other.trials} for other in retained):
                retained.append(manifest)
        return retained[1:]

    def prepare_resume(self, directory: Path) -> "SweepManifest":
        """Return the manifest with which to continue the sweep in `directory`, if there is one.

        Raises:
            InputError: If that sweep has other data, models or fixed settings.
        """
        if not (path := directory / MANIFEST_FILENAME).exists():
            return self
        previous = read_manifest(path)
        old, new = (
            Settings.stored(m.entry.fixed_settings).with_defaults() for m in (previous, self)
        )
        ignored = {"data", *previous.entry.axes, *self.entry.axes}
        fixed = {name: value for name, value in vars(new).items() if name not in ignored}
        differences = format_differences(vars(old), fixed)
        if previous.data != self.data:
            differences.insert(0, f"--data {old.data} had a different checksum")
        if any(previous.architectures.get(k, v) != v for k, v in self.architectures.items()):
            differences.append("the model had a different architecture or different code")
        if differences:
            raise InputError(
                f"{directory} contains another sweep: {'; '.join(differences)}. Use another --out."
            )
        # The digests are part of the study's name, so none can be added to an existing sweep.
        previous_digests = previous.architectures
        missing_keys = {k + DEFINITION_SUFFIX for k in previous_digests} - previous_digests.keys()
        digests = {k: v for k, v in self.architectures.items() if k not in missing_keys}
        if digests != self.architectures:
            _logger.warning(
                "%s has no digest of the model's code. If you have edited it, use another --out.",
                directory,
            )
        return msgspec.structs.replace(self, architectures=digests)


def write_manifest(directory: Path, manifest: SweepManifest) -> None:
    """Write sweep.json in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    write_json(directory / MANIFEST_FILENAME, msgspec.to_builtins(manifest), FORMAT_VERSION)


def read_manifest(path: Path) -> SweepManifest:
    """Read the manifest file `path`, or raise InputError if it is corrupt."""
    try:
        return msgspec.convert(read_json(path, FORMAT_VERSION), SweepManifest)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} is corrupt ({error}). Delete it and repeat the sweep command to regenerate it."
        ) from error
