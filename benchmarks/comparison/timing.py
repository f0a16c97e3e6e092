"""Times the recipes in interleaved rounds on one thread, separately from the tuning runs."""

import statistics
import time
from dataclasses import replace

import torch

from benchmarks.comparison.recipes import Recipe, Task
from flatstep.experiments import runtime
from flatstep.experiments.allocator import configure_allocator
from flatstep.experiments.data import load_dataset
from flatstep.experiments.data.builder import PreparedDataset
from flatstep.experiments.data.normalization import Normalization
from flatstep.experiments.data.splits import subsample_dataset
from flatstep.experiments.training.trainer import Trainer

NUM_ROUNDS, NUM_STEPS = 5, 20


def measure_relative_times(task: Task, recipes: list[Recipe]) -> dict[str, float]:
    """Return the training time of each recipe, relative to that of the first recipe."""
    configure_allocator()  # as `flatstep train` does
    torch.set_num_threads(1)
    cpu, batch_size = torch.device("cpu"), task.settings.with_defaults().batch_size
    data = subsample_dataset(load_dataset(task.settings.data), NUM_STEPS * batch_size)
    normalization = Normalization.from_split(data.train)

    def time_recipe(recipe: Recipe) -> float:
        # A one-epoch run has the same fraction of perturbed steps as a full run.
        settings = recipe.create_settings(task, recipe.get_initial_values(task), seed=0)
        settings = replace(settings, epochs=1).with_defaults(
            model="mlp", augment="none", precision=runtime.get_native_precision(cpu)
        )
        if len(data.train) < NUM_STEPS * batch_size:
            settings = replace(settings, epochs=5)
        trainer = Trainer(
            PreparedDataset(settings, data, "", normalization), runtime.DistributedContext(cpu)
        )
        start_time = time.perf_counter()
        for _ in range(settings.epochs):
            list(trainer.iter_steps())
        return (time.perf_counter() - start_time) * recipe.epoch_factor

    rounds = [[time_recipe(recipe) for recipe in recipes] for _ in range(1 + NUM_ROUNDS)][1:]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return {r.name: round(t / medians[0], 2) for r, t in zip(recipes, medians, strict=True)}
