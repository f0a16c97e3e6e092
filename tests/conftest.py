import gc
import os
import signal
from collections import defaultdict

import pytest
import torch
from hypothesis import settings
from support.forks import start_server
from support.methods import COMPOSED_CASES, METHODS

from flatstep.engine import scalars
from flatstep.engine.rng_state import seed_global_rngs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

# Tests run in parallel, so each process, including child processes, gets one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# A background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="The device of tests/engine and tests/methods: cpu, an accelerator such as cuda, or "
        "simulated, which runs the accelerator code path on CPU tensors.",
    )
    parser.addoption(
        "--exhaustive", action="store_true", help="Run all variants of `sample_variants` tests."
    )


def pytest_collection_modifyitems(config, items):
    """Keep `count` variants per method of each test with the marker ``sample_variants(count)``.

    Consecutive methods take consecutive variants, so every method and every variant runs.
    """
    if config.getoption("--exhaustive"):
        return
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        if marker := item.get_closest_marker("sample_variants"):
            tests[item.function, *marker.args][item.callspec.params["method"].name].append(item)
    deselected = {
        item
        for (_, count), variants_by_method in tests.items()
        for method_index, variants in enumerate(variants_by_method.values())
        for index, item in enumerate(variants)
        if (index - method_index * count) % len(variants) >= count
    }
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


def pytest_collection_finish():
    gc.freeze()  # frameworks call gc.collect() in every run, which would scan all imports


@pytest.fixture(autouse=True, scope="session")
def _start_fork_server():
    start_server()


@pytest.fixture(params=METHODS, ids=lambda method: method.name)
def method(request):
    return request.param


@pytest.fixture(params=COMPOSED_CASES, ids=lambda method: method.name)
def composed_method(request):
    return request.param


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    seed_global_rngs(0)
    monkeypatch.setenv("FLATSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _select_device(request, monkeypatch):
    device = request.config.getoption("--device")
    if device == "cpu" or request.path.parent.name not in ("engine", "methods"):
        yield
    elif device == "simulated":
        monkeypatch.setattr(scalars, "is_host", lambda device: False)
        yield
    else:
        torch.set_default_device(device)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
        torch.set_default_device(None)
