"""Only processes that flatstep starts change the process-wide allocator settings."""

from pathlib import Path

from support.files import run_command

import flatstep
from flatstep.experiments.allocator import configure_allocator

OPTIONS = {"model": "support.sweep_processes:build_model_and_record_allocator", "epochs": 1}


def test_library_calls_do_not_configure_allocator():
    configure_allocator.cache_clear()
    result = flatstep.train(flatstep.Settings(**OPTIONS))
    flatstep.probe(
        [result.folder], options=flatstep.ProbeOptions(sample=8, steps=1), model=OPTIONS["model"]
    )
    assert configure_allocator.cache_info().currsize == 0
    assert Path("allocator.log").read_text() == "False"


def test_command_configures_allocator():
    run_command("train", *(f"--{name}={value}" for name, value in OPTIONS.items()))
    assert Path("allocator.log").read_text() == "True"


def test_sweep_configures_allocator_only_in_workers():
    configure_allocator.cache_clear()
    flatstep.sweep(OPTIONS | {"repeats": 1})
    assert configure_allocator.cache_info().currsize == 0
    assert Path("allocator.log").read_text() == "True"
