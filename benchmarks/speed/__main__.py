"""Benchmarks flatstep and its peers, and prints Markdown tables. All sections take over an hour."""

import argparse
import inspect
import platform
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.speed.timing import TableRows
from benchmarks.speed.workloads import BASES, MODELS
from flatstep.experiments.runtime import select_device

# Each section is a module. Its `run_benchmark` receives the options that its signature names.
SECTIONS = [
    *("training", "overhead", "operators", "gpu", "methods"),
    *("frameworks", "memory", "rounding", "commands", "sweeps"),
    *("finetuning", "image_memory"),
]


def resolve_source(source: str) -> str:
    """Make a data set path absolute, because subprocesses have another working directory."""
    return str(Path(source).absolute()) if Path(source).exists() else source


def format_environment() -> str:
    """Describe the host without package metadata, so that flatstep can run from source."""
    device = select_device(None)
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return (
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"device {get_name(device) if get_name else device.type}, "
        f"processor {processor}, {torch.get_num_threads()} threads"
    )


def print_table(rows: TableRows) -> None:
    for index, row in enumerate(rows):
        if index == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_option = parser.add_argument
    add_option("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    add_option("--cifar10", type=resolve_source, default="cifar10", help="name, path or synthetic")
    add_option("--fashion", type=resolve_source, default="fashion-mnist", help="name or path")
    add_option("--models", nargs="+", choices=MODELS, help="the models (default: per section)")
    add_option("--bases", nargs="+", choices=BASES, help="the base optimizers of overhead")
    add_option("--tiny", action="store_true", help="run gpu and operators on small models")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    print(format_environment())
    for section in arguments.sections or SECTIONS:
        module = import_module(f"{__package__}.{section}")
        names = inspect.signature(module.run_benchmark).parameters
        options = {
            name: value for name, value in vars(arguments).items() if value and name in names
        }
        print(f"\n{section}: {module.__doc__.strip()}\n", flush=True)
        print_table(module.run_benchmark(**options))


if __name__ == "__main__":
    main()
