import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.files import generate_pixels, run_command, write_class_directories

import flatstep
from flatstep import InputError, Settings
from flatstep.experiments.data import load_dataset
from flatstep.experiments.text import escape_spreadsheet_cell

CLASSES = ["007", "=cmd|é", "dog"]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """A run that memorizes random images. Its test images are partly others."""
    root = tmp_path_factory.mktemp("prediction")
    write_class_directories(root / "data/train", CLASSES, count=5, side=20)
    write_class_directories(root / "data/test", CLASSES, count=9, side=20)
    options = {"model": "cnn", "augment": "none", "precision": "fp32", "validation": 0}
    settings = Settings(data=root / "data", image_size=16, epochs=25, **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FLATSTEP_CACHE", str(root / "cache"))
        return flatstep.train(settings, root / "run")


def test_predictions_match_training_evaluation_and_report(trained_run):
    predictions = flatstep.predict(trained_run.folder, trained_run.folder.parent / "data/test")
    matrix = np.zeros((3, 3), int)
    for path, name, _ in predictions:
        matrix[CLASSES.index(Path(path).parent.name), CLASSES.index(name)] += 1
    assert 100 * matrix.trace() / 27 == pytest.approx(trained_run.test_accuracy)
    assert 15 <= matrix.trace() < 27
    flatstep.report(trained_run.folder, ["report.md", "report.html"])
    expected = [f"{100 * matrix[2, 2] / 9:.1f}", "9", *map(str, matrix[2])]
    assert f"| dog | {' | '.join(expected)} |" in Path("report.md").read_text("utf-8")
    html_row = re.search('<th scope="row">dog</th>(.*)', Path("report.html").read_text("utf-8"))[1]
    assert re.findall(">([^<]+)</td>", html_row) == expected
    assert html_row.endswith(f'<td class="correct">{matrix[2, 2]}</td></tr>')


def test_report_lists_frequent_errors_for_many_classes():
    np.savez("data.npz", x=generate_pixels(200, 4), y=np.arange(200) % 40)
    flatstep.report(flatstep.train(Settings(data="data.npz", epochs=1)).folder, "report.md")
    text = Path("report.md").read_text("utf-8")
    assert (
        len(re.findall(r"^\| \d+ \| (100\.0 \| 1 \| |0\.0 \| 1 \| \d+ \(1\)) \|$", text, re.M))
        == 40
    )


def test_loaded_model_includes_normalization_and_exports(trained_run):
    model = flatstep.load_model(trained_run.folder)
    assert (model.classes, model.input_shape, model.training) == (CLASSES, (3, 16, 16), False)
    test = load_dataset(trained_run.folder.parent / "data", 16).test
    images = torch.from_numpy(test.inputs).movedim(3, 1)
    loss = torch.nn.functional.cross_entropy(model(images), torch.from_numpy(test.labels))
    assert loss.item() == pytest.approx(trained_run.history[-1].test_loss, rel=1e-4)
    exported = torch.export.export(
        model, (images[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    torch.testing.assert_close(exported.module()(images), model(images.float()))
    with pytest.raises(InputError, match=r"inputs of shape \(3, 16, 16\)"):
        model(images.movedim(1, 3))


def test_model_option_that_a_builtin_run_would_ignore_raises(trained_run):
    run, images = trained_run.folder, trained_run.folder.parent / "data/test"
    with pytest.raises(InputError, match="uses the model cnn, not mine:build"):
        flatstep.predict(run, images, model="mine:build")
    with pytest.raises(InputError, match="uses the model cnn, not resnet20"):
        flatstep.load_model(run, model="resnet20")
    assert flatstep.load_model(run, model="cnn").classes == CLASSES


def test_command_writes_csv_whose_names_stay_text(trained_run):
    images = trained_run.folder.parent / "data/train"
    shutil.copy(images / "007/0.png", "=1+1.png")
    shutil.copy(images / "=cmd|é/0.png", 'a, "b"\x1b[31m.PNG')
    names = ["=1+1.png", 'a, "b"\x1b[31m.PNG']
    run_command("predict", trained_run.folder, *names, "--out", "new/p.csv")
    with Path("new/p.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "class", "probability"]
    assert [row[:2] for row in rows] == [["'=1+1.png", "'007"], [names[1], "'=cmd|é"]]
    assert all(0.5 < float(row[2]) <= 1 for row in rows)
    table = run_command("predict", trained_run.folder, *names).stdout
    assert re.search(r"=1\+1\.png +007 +[01]\.\d{3}", table)
    assert "\x1b" not in table


@pytest.mark.parametrize(
    "text",
    [
        "@a",
        " -1",
        "\t=1",
        "1e5",
        "1-2",
        "3/4",
        "01",
        "TRUE",
        "MARCH1",
        "Jan 5",
        "$5",
        "5 PM",
        "1" * 16,
    ],
)
def test_text_that_spreadsheets_convert_is_escaped(text):
    assert escape_spreadsheet_cell(text) == f"'{text}"


@pytest.mark.parametrize(
    "text", ["cat", "0", "42", "photos/1.jpg", "1.jpg", "3d", "may", "1/2.png", "e1"]
)
def test_other_text_is_not_escaped(text):
    assert escape_spreadsheet_cell(text) == text


def test_high_bit_depth_images_are_scaled_like_the_training_images():
    for index in range(12):
        values = np.uint16(30_000 + 200 * (index % 2) + generate_pixels(8, 8, seed=index) // 8.0)
        Path(f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(f"data/{index % 2}/{index}.png")
    run = flatstep.train(Settings(data="data", epochs=10)).folder
    for name in "01":
        assert {p.class_name for p in flatstep.predict(run, f"data/{name}")} == {name}


def test_16_bit_image_is_classified_like_its_8_bit_equivalent(trained_run):
    pixels = generate_pixels(20, 20) // 2
    Image.fromarray(pixels).save("8.png")
    Image.fromarray(pixels * np.uint16(257)).save("16.png")
    first, second = flatstep.predict(trained_run.folder, ["8.png", "16.png"])
    assert first[1:] == second[1:]


@pytest.mark.parametrize("factor", [1, 1 / 255, 255])
def test_differently_scaled_inputs_are_reported(trained_run, factor, caplog):
    np.savez("new.npz", x=generate_pixels(3, 16, 16, 3) * float(factor))
    flatstep.predict(trained_run.folder, "new.npz")
    assert ("scaled differently" in caplog.text) == (factor != 1)


def test_array_run_predicts_arrays_and_rejects_images():
    result = flatstep.train(Settings(epochs=3, precision="fp32"))
    test = load_dataset("digits").test
    np.savez("new.npz", x=test.inputs)
    predictions = flatstep.predict(result.folder, "new.npz", best=True)
    accuracy = 100 * (test.labels == [int(p.class_name) for p in predictions]).mean()
    assert (predictions[1].path, accuracy) == (
        "new.npz:x[1]",
        pytest.approx(result.best_epoch_test_accuracy),
    )
    Image.new("L", (8, 8)).save("digit.png")
    with pytest.raises(InputError, match="not trained on pixels"):
        flatstep.predict(result.folder, "digit.png")


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "at least one image"),
        ("missing.png", {}, "does not exist"),
        ("empty", {}, "contains no images"),
        ("text.png", {}, "Cannot read the image 'text.png'"),
        ("text.png", {"out": "text.png"}, "must end in .csv"),
        ("text.png", {"best": True}, "no validation split"),
        ("table.npz", {}, r"have shape \(4,\)"),
    ],
)
def test_invalid_input_raises(trained_run, paths, options, message):
    Path("empty").mkdir()
    Path("text.png").write_text("text")
    np.savez("table.npz", x=np.eye(4))
    with pytest.raises(InputError, match=message):
        flatstep.predict(trained_run.folder, paths, **options)
