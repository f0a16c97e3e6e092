"""Tables 3 and 4 of the CS-SAM paper (arXiv 2610.29192), and the sweep that reproduces them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from msgspec.structs import replace

from flatstep.experiments.sweeps.paper_grids import PAPER_GRIDS
from flatstep.experiments.sweeps.parsing import parse_plan
from flatstep.experiments.sweeps.spec import SweepSpec

TaskName = Literal["resnet20-cifar10", "resnet32-cifar10", "resnet20-cifar100", "resnet32-cifar100"]
RowName = Literal[
    "sam-constant", "sam-cosine", "usam-constant", "usam-cosine", "cssam-gradient", "cssam-loss",
    "cs-gd", "cssam-momentum",
]  # fmt: skip
_PAPER_SEEDS = [3107, 3407, 4096]
_PAPER_EPOCHS = 200


class PublishedResult(NamedTuple):
    """A test accuracy from Table 3, and its settings from Table 4 in the order of the grid."""

    mean: float
    deviation: float
    settings: tuple[float, ...]


# For each row, one (mean, standard deviation, *settings) per task, in the order of `TaskName`.
_PUBLISHED_RESULTS: dict[str, list[tuple[float, ...]]] = {
    "sam-constant": [
        (90.60, 0.20, 0.3, 0.2),
        (91.24, 0.08, 0.3, 0.2),
        (64.66, 0.61, 0.1, 0.2),
        (65.55, 0.62, 0.1, 0.2),
    ],
    "sam-cosine": [
        (90.49, 0.16, 1, 0.1),
        (91.16, 0.23, 0.3, 0.2),
        (65.32, 0.21, 0.3, 0.2),
        (66.07, 0.69, 0.3, 0.2),
    ],
    "usam-constant": [
        (90.15, 0.30, 0.3, 0.3),
        (90.91, 0.11, 0.3, 1),
        (64.73, 0.12, 0.3, 1),
        (65.61, 0.40, 0.3, 0.3),
    ],
    "usam-cosine": [
        (90.13, 0.41, 0.3, 0.3),
        (90.84, 0.19, 0.3, 0.3),
        (65.33, 0.13, 0.3, 0.3),
        (66.77, 0.34, 0.3, 0.3),
    ],
    "cssam-gradient": [
        (90.87, 0.30, 0.8, 0.4, 0.02),
        (91.72, 0.33, 0.8, 0.4, 0.02),
        (65.18, 0.42, 0.4, 0.2, 0.02),
        (66.80, 0.59, 0.4, 0.4, 0.02),
    ],
    "cssam-loss": [
        (91.01, 0.06, 3, 3, 10),
        (91.73, 0.22, 3, 1, 1),
        (65.68, 0.34, 3, 3, 3),
        (67.06, 0.44, 3, 3, 3),
    ],
}
# Rows that are not in the paper, as overrides of its cssam-loss settings.
_ADDITIONAL_ROWS: dict[str, dict[str, Any]] = {
    "cs-gd": {"rho": [0]},
    "cssam-momentum": {"lr": [0.3], "momentum": 0.9, "weight_decay": 5e-4, "schedule": "cosine"},
}


@dataclass(frozen=True)
class Table3Options:
    """The part of Table 3 to run.

    Args:
        task: The columns of the table. The default is all four.
        method: The rows of the table. The default is the paper's six. cs-gd is cssam-loss with
            rho = 0; cssam-momentum is cssam-loss with momentum, weight decay and a cosine schedule.
        grid: chosen uses the settings in Table 4; paper first tunes over the paper's full grids.
        epochs: The number of epochs per run.
        examples: The maximum number of examples in each split.
        repeats: The number of the paper's three seeds to use.
        cifar10: The name or path of the CIFAR-10 dataset.
        cifar100: The name or path of the CIFAR-100 dataset.
        precision: The precision of the forward pass. The default is bf16 if the device supports
            it natively.
        capture: Replay each step as one CUDA graph, as in flatstep train.
    """

    task: tuple[TaskName, ...] = ()
    method: tuple[RowName, ...] = ()
    grid: Literal["chosen", "paper"] = "chosen"
    epochs: int = _PAPER_EPOCHS
    examples: int | None = None
    repeats: Literal[1, 2, 3] = 3
    cifar10: str = "cifar10"
    cifar100: str = "cifar100"
    precision: Literal["fp32", "bf16"] | None = None
    capture: bool = False

    @property
    def cells(self) -> list[tuple[str, str]]:
        """The selected (task, row) pairs."""
        tasks, rows = self.task or get_args(TaskName), self.method or _PUBLISHED_RESULTS
        return list(dict.fromkeys((task, row) for task in tasks for row in rows))

    @property
    def is_reduced(self) -> bool:
        """Whether the epoch count or the dataset size differs from the paper's."""
        return self.epochs != _PAPER_EPOCHS or self.examples is not None

    def get_directory(self, out: Path) -> Path:
        """Return the sweep directory under `out`. Each size and precision has its own."""
        suffix = f"-{self.epochs}-epochs-{self.examples or 'all'}-examples" * self.is_reduced
        return out / "-".join(filter(None, [f"table3{suffix}", self.precision]))

    def build_specs(self) -> list[SweepSpec]:
        """Return one spec per cell. As in the paper, they select on test accuracy."""
        tables = {f"{task}-{row}": self._build_method_table(task, row) for task, row in self.cells}
        return [replace(spec, selection_split="test") for spec in parse_plan({"methods": tables})]

    def _build_method_table(self, task: str, row: str) -> dict[str, Any]:
        model, data = task.split("-")
        paper_row = "cssam-loss" if row in _ADDITIONAL_ROWS else row
        method, _, schedule = (
            paper_row.partition("-")
            if paper_row not in PAPER_GRIDS
            else (paper_row, "", "constant")
        )
        grid = PAPER_GRIDS[method]
        if self.grid == "chosen":
            result = get_published_result(task, paper_row)
            assert result is not None
            grid = grid | {k: [value] for k, value in zip(grid, result.settings, strict=False)}
        return {
            "data": getattr(self, data),
            "model": model,
            "method": method,
            "schedule": schedule,
            "epochs": self.epochs,
            "validation": 0,
            "capture": self.capture,
            "seed": _PAPER_SEEDS[: self.repeats],
            **({} if self.examples is None else {"examples": self.examples}),
            **({} if self.precision is None else {"precision": self.precision}),
            **grid | _ADDITIONAL_ROWS.get(row, {}),
        }


def get_published_result(task: str, row: str) -> PublishedResult | None:
    """Return the paper's result for `task` and `row`, or None if it has no such row."""
    if row in _ADDITIONAL_ROWS:
        return None
    mean, deviation, *settings = _PUBLISHED_RESULTS[row][get_args(TaskName).index(task)]
    return PublishedResult(mean, deviation, tuple(settings))
