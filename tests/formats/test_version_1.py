"""Files that format version 1 wrote open and resume. write_fixtures.py generated them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from PIL import Image
from support import format_cases as cases
from support.files import run_command

import flatstep
from flatstep.experiments.data import load_dataset

FIXTURE_DIRECTORY = Path(__file__).parent / "v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def _fixture_copy(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_files(directory):
    paths = (path for path in Path(directory).iterdir() if path.name != ".lock")
    return {path.name: path.read_bytes() for path in paths}


def get_schema(value):
    """Replace each leaf of a JSON value with its type."""
    if isinstance(value, dict):
        return {key: get_schema(item) for key, item in value.items()}
    if isinstance(value, list):
        return [get_schema(item) for item in value]
    return float if type(value) is int else type(value)


@pytest.mark.parametrize("name", cases.OPTIMIZER_CASES)
def test_optimizer_state_resumes_to_stored_parameters(name):
    stored = torch.load(FIXTURE_DIRECTORY / "optimizers" / f"{name}.pt", weights_only=True)
    model, optimizer = cases.build_optimizer(name)
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert optimizer.steps_taken == 3
    cases.run_steps(model, optimizer, 3)
    torch.testing.assert_close(model.state_dict(), stored["expected_model"], rtol=0, atol=1e-12)


@pytest.mark.usefixtures("_fixture_copy")
def test_finished_run_is_found_in_default_directory_and_not_rewritten():
    (directory,) = Path("runs").glob("*-cnn-*")
    stored_files = read_files(directory)
    result = flatstep.train(cases.FINISHED_RUN, on_step=lambda _: pytest.fail("retrained"))
    assert result.folder == directory
    assert read_files(directory) == stored_files
    summary = read_json(directory / "result.json")
    assert summary.pop("format") == 1
    assert {name: getattr(result, name) for name in summary} == summary
    assert [row.epoch for row in result.history] == [1, 2]
    assert all(row.curvature > 0 for row in result.history)


@pytest.mark.usefixtures("_fixture_copy")
def test_result_is_rebuilt_from_checkpoint_of_finished_run():
    (directory,) = Path("runs").glob("*-cnn-*")
    stored_files = read_files(directory)
    for name in ("result.json", "history.csv", "weights.pt", "best-weights.pt"):
        (directory / name).unlink()
    flatstep.train(cases.FINISHED_RUN)
    assert read_json(directory / "result.json") == json.loads(stored_files["result.json"])
    assert (directory / "history.csv").read_bytes() == stored_files["history.csv"]
    for name in ("weights.pt", "best-weights.pt"):
        expected = torch.load(FIXTURE_DIRECTORY / directory / name)
        torch.testing.assert_close(torch.load(directory / name), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("_fixture_copy")
def test_interrupted_resnet_run_resumes_in_default_directory():
    (directory,) = Path("runs").glob("*-resnet20-*")
    steps = []
    result = flatstep.train(cases.INTERRUPTED_RUN, on_step=steps.append)
    assert (result.folder, result.status, len(steps)) == (directory, "finished", 4)
    actual, expected = result.history[-1], EXPECTED["resumed_epoch"]
    assert actual.gradient_evaluations == expected["gradient_evaluations"]
    for name in ("train_loss", "step_size", "radius"):  # rounding depends on the CPU
        assert getattr(actual, name) == pytest.approx(expected[name], rel=0.05)


@pytest.mark.usefixtures("_fixture_copy")
@pytest.mark.parametrize("model", cases.BUILT_IN_MODELS)
def test_built_in_model_keeps_architecture_digest(model):
    flatstep.train(replace(cases.FINISHED_RUN, model=model, epochs=1, examples=4), "run")
    description = read_json("run/run.json")
    assert description["architecture"] == EXPECTED["architectures"][model]
    (stored_path,) = Path("runs").glob("*-cnn-*/run.json")
    stored = read_json(stored_path)
    assert description.keys() >= stored.keys()
    for section in ("settings", "data", "versions", "hardware"):
        assert description[section].keys() >= stored[section].keys()


@pytest.mark.usefixtures("_fixture_copy")
@pytest.mark.parametrize("pattern", ["runs/*-cnn-*", "sweep/sgd"])
def test_stored_weights_predict_with_stored_accuracy(pattern):
    (directory,) = Path().glob(pattern)
    data = load_dataset("images.npz")
    np.savez("test.npz", x=data.test.inputs)
    predicted = [data.classes.index(p.class_name) for p in flatstep.predict(directory, "test.npz")]
    (row, *_) = flatstep.report(directory, [])
    assert 100 * (data.test.labels == predicted).mean() == pytest.approx(
        row.last_test_accuracy.mean
    )
    assert flatstep.load_model(directory).classes == data.classes


def convert_to_format_1(directory):
    """Reduce run.json to the keys that format 1 has."""
    stored = read_json(*FIXTURE_DIRECTORY.glob("runs/*-cnn-*/run.json"))
    metadata = read_json(directory / "run.json")
    metadata = {key: metadata[key] for key in stored} | {"format": 1}
    for section in ("settings", "data"):
        metadata[section] = {key: metadata[section][key] for key in stored[section]}
    (directory / "run.json").write_text(json.dumps(metadata))


def test_run_on_transparent_images_keeps_its_white_background():
    for index in range(10):
        image = Image.new("RGBA", (8, 8))
        image.paste("#e6e6e6", (0, 0, 4, 8) if index % 2 else (0, 0, 8, 4))
        on_white = Image.alpha_composite(Image.new("RGBA", (8, 8), "white"), image).convert("RGB")
        for root, content in {"transparent": image, "white": on_white}.items():
            Path(root, str(index % 2)).mkdir(parents=True, exist_ok=True)
            content.save(Path(root, str(index % 2), f"{index}.png"))
    settings = flatstep.Settings(data="white", epochs=5)
    expected = flatstep.train(settings, "run")
    convert_to_format_1(expected.folder)
    assert flatstep.train(replace(settings, data="transparent"), "run") == expected
    assert [p.class_name for p in flatstep.predict("run", "transparent")] == list("0000011111")


@pytest.mark.usefixtures("_fixture_copy")
@pytest.mark.parametrize("out", [None, "run"])
def test_run_without_hyperparameters_resumes_in_plain_recipe(out):
    settings = replace(cases.INTERRUPTED_RUN, lr=None, rho=None, examples=16)
    directory = flatstep.train(replace(settings, recipe="plain"), out).folder
    convert_to_format_1(directory)
    result = flatstep.train(settings, out, on_step=lambda _: pytest.fail("retrained"))
    assert result.folder == directory


@pytest.mark.usefixtures("_fixture_copy")
def test_killed_sweep_resumes_and_reuses_finished_runs():
    finished = {
        path.parent: read_files(path.parent) for path in Path().glob("sweep/*/*/result.json")
    }
    stored_sgd = read_json("sweep/sgd/sweep.json")
    (interrupted,) = {path.parent for path in Path().glob("sweep/*/*/run.json")} - finished.keys()
    first_epoch = (interrupted / "history.csv").read_text()
    manifests = flatstep.sweep(cases.SECOND_SWEEP, workers=1)
    assert [[trial.run for trial in m.trials] for m in manifests] == EXPECTED["sweep_runs"]
    assert [len(manifest.reruns) for manifest in manifests] == [0, 1]
    assert {trial.score.status for m in manifests for trial in m.trials} == {"finished"}
    assert {directory: read_files(directory) for directory in finished} == finished
    assert (interrupted / "history.csv").read_text().startswith(first_epoch)
    assert read_json("sweep/sgd/sweep.json") == stored_sgd
    studies = [
        optuna.get_all_study_names(f"sqlite:///{shutil.copy(root / 'sweep/optuna.db', 'copy.db')}")
        for root in (FIXTURE_DIRECTORY, Path())
    ]
    assert set(studies[0]) <= set(studies[1])
    assert len(studies[1]) <= len(studies[0]) + 1  # the reruns of the best trial


@pytest.mark.usefixtures("_fixture_copy")
def test_archived_manifest_keeps_its_digest():
    (archived,) = Path("sweep/sgd").glob("sweep-*.json")
    archived.replace("sweep/sgd/sweep.json")
    flatstep.sweep(cases.SWEEP_OPTIONS | {"methods": {"sgd": {"lr": [0.02, 0.05]}}}, workers=1)
    assert read_json(archived) == read_json(FIXTURE_DIRECTORY / archived)


@pytest.mark.usefixtures("_fixture_copy")
def test_report_reads_runs_and_partial_sweep():
    rows = flatstep.report(["runs", "sweep"], out="report.csv")
    assert len(rows) == 5  # two runs, sam, and the two searches of sgd
    accuracies = {str(row.test_accuracy) for row in rows}
    summary = read_json(*Path("runs").glob("*/result.json"))
    assert f"{summary['best_epoch_test_accuracy']:.2f}" in accuracies


@pytest.mark.usefixtures("_fixture_copy")
def test_probe_of_stored_run_reproduces_stored_measurements():
    stored = read_json("probe/probe.json")
    flatstep.probe(
        list(Path("runs").glob("*-cnn-*")), "probe", cases.PROBE_OPTIONS, data="images.npz"
    )
    actual = read_json("probe/probe.json")
    assert get_schema(actual) == get_schema(stored)
    for name in ("test_accuracy", "loss", "worst_sharpness"):
        assert actual["runs"][0][name] == pytest.approx(stored["runs"][0][name], rel=1e-3)


@pytest.mark.usefixtures("_fixture_copy")
def test_reproduction_rewrites_stored_results():
    stored = read_json("reproductions/smoothing.json")
    assert run_command("reproduce", "smoothing").returncode == 0
    actual = read_json("reproductions/smoothing.json")
    assert get_schema(actual) == get_schema(stored)
    assert [c["holds"] for c in actual["claims"]] == [c["holds"] for c in stored["claims"]]
