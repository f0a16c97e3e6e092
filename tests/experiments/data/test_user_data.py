import itertools
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image
from support.files import generate_pixels, write_class_directories

from flatstep import InputError
from flatstep.experiments.data import image_directory, load_dataset
from flatstep.experiments.data.dataset import Split
from flatstep.experiments.data.splits import build_splits, subsample_dataset


def get_split_sizes(data):
    return {name: len(split) for name, split in data.splits.items()}


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ([""], {"train": 8, "test": 2}),
        (["train"], {"train": 8, "test": 2}),
        (["train", "test"], {"train": 10, "test": 10}),
        (["Training", "VAL"], {"train": 10, "test": 10}),
        (["training_set", "seg_test/seg_test"], {"train": 10, "test": 10}),
        (["trainData", "TestSet"], {"train": 10, "test": 10}),
        (["train2017", "eval"], {"train": 10, "test": 10}),
        (["trainset", "dev", "test"], {"train": 10, "validation": 10, "test": 10}),
        (["unzipped/train", "unzipped/test"], {"train": 10, "test": 10}),
        (["train", "valid", "test"], {"train": 10, "validation": 10, "test": 10}),
    ],
)
def test_directory_layout_determines_splits(tmp_path, splits, expected):
    for split in splits:
        write_class_directories(tmp_path / "data" / split)
    data = load_dataset(tmp_path / "data")
    assert (get_split_sizes(data), data.classes) == (expected, ["cat", "dog"])


def test_class_named_train_is_not_a_split(tmp_path):
    root = write_class_directories(tmp_path / "data", ["bus", "test_tube", "train"])
    assert load_dataset(root).classes == ["bus", "test_tube", "train"]


def test_non_image_files_and_unusual_names_do_not_change_data(tmp_path):
    clean = load_dataset(write_class_directories(tmp_path / "clean"))
    names = ["a [b] $x^ 猫, 'é'", os.fsdecode(b"z\xff")]
    root = write_class_directories(tmp_path / "messy [1]", names)
    for extra_file in (".DS_Store", "README.txt", "__MACOSX/x/._0.png", ".ipynb_checkpoints/0.png"):
        for directory in (root, root / names[0]):
            (directory / extra_file).parent.mkdir(exist_ok=True, parents=True)
            (directory / extra_file).write_bytes(b"\0")
    (root / names[0] / "Thumbs.db").write_bytes(b"\0")
    (root / names[0] / "0.png").rename(root / names[0] / "0 (copy).PNG")
    (root / names[1] / "4 more").mkdir()
    (root / names[1] / "4.png").rename(root / names[1] / "4 more" / "4.Png")
    for _ in ("decoded", "cached"):
        cluttered = load_dataset(root)
        assert (cluttered.checksum, cluttered.classes) == (
            clean.checksum,
            names,
        )


def test_class_names_are_unicode_normalized(tmp_path):
    write_class_directories(tmp_path / "data/train", ["a", "caf\u00e9"])
    write_class_directories(tmp_path / "data/test", ["cafe\u0301"])
    assert set(load_dataset(tmp_path / "data").test.labels) == {1}


def rotate_with_exif_tag(image):
    image = image.transpose(Image.Transpose.ROTATE_90)
    image.getexif()[0x0112] = 6
    return image


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        *[("x.png", lambda image, m=mode: image.convert(m)) for mode in ("LA", "P", "RGBA")],
        ("x.JPG", lambda image: image.convert("CMYK")),
        ("x.gif", lambda image: image),
        ("x.png", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257)),
        ("x.png", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 16)),
        ("x.tif", lambda image: Image.fromarray(np.asarray(image) / np.float32(255))),
        ("x.jpeg", lambda image: image.resize((400, 400))),
        ("x.bmp", lambda image: image.crop((-8, 0, 24, 16))),
        ("x.png", rotate_with_exif_tag),
    ],
)
def test_image_mode_and_size_do_not_change_decoded_pixels(tmp_path, name, convert):
    expected = np.add.outer(10 * np.arange(16), 4 * np.arange(16)).astype(np.uint8)
    write_class_directories(tmp_path / "data/train")
    (tmp_path / "data/test/cat").mkdir(parents=True)
    image = convert(Image.fromarray(expected))
    image.save(tmp_path / "data/test/cat" / name, exif=image.getexif())
    decoded = load_dataset(tmp_path / "data").test.inputs[0].astype(int)
    assert np.abs(decoded - expected[..., None])[:, 2:-2].max() <= 5


def test_each_load_reads_the_images_once_for_the_checksum(tmp_path, monkeypatch):
    root, row_counts = write_class_directories(tmp_path / "data"), []
    iter_chunks = Split.iter_chunks
    monkeypatch.setattr(Split, "iter_chunks", lambda s: row_counts.append(len(s)) or iter_chunks(s))
    for _ in ("decoded", "cached"):
        row_counts.clear()
        data = load_dataset(root)
        checksum = data.checksum
        assert row_counts == [len(data.train), len(data.test)]
        assert checksum == replace(data).checksum


def test_cache_is_reused_until_images_change(tmp_path, monkeypatch):
    root, calls = write_class_directories(tmp_path / "data"), []
    write = image_directory.write_images
    monkeypatch.setattr(image_directory, "write_images", lambda *a: calls.append(1) or write(*a))
    original_checksum = load_dataset(root).checksum
    assert (load_dataset(root).checksum, len(calls)) == (original_checksum, 1)
    (entry,) = (tmp_path / "cache/decoded").glob("*.bin")
    entry.write_bytes(entry.read_bytes()[:200])
    assert (load_dataset(root).checksum, len(calls)) == (original_checksum, 2)
    entry.write_bytes(b"flipped" + entry.read_bytes()[7:])
    assert (load_dataset(root).checksum, len(calls)) == (original_checksum, 3)
    Image.new("RGB", (16, 16), "red").save(root / "cat/0.png")
    assert load_dataset(root).checksum != original_checksum
    assert load_dataset(root, 8).input_shape == (3, 8, 8)


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (lambda root: (root / "train/cat/2.png").write_bytes(b"text"), r"cat/2\.png.*Convert it"),
        (lambda root: os.truncate(root / "train/dog/1.png", 300), r"dog/1\.png.*truncated"),
        (lambda root: (root / "train/bird").mkdir(), r"bird' contains no images"),
        (
            lambda root: write_class_directories(root / "test", ["fox"]),
            "class 'fox' has no training images",
        ),
        (lambda root: (root / "test").mkdir(), "test contains no class directories"),
        (lambda root: (root / "train/cat/loop").symlink_to(root / "train"), "is a link"),
        (lambda root: Image.new("1", (10_000, 9_000)).save(root / "train/cat/big.png"), "pixels"),
    ],
)
def test_invalid_directory_error_names_cause(tmp_path, corrupt_directory, message):
    write_class_directories(tmp_path / "data/train")
    corrupt_directory(tmp_path / "data")
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "data")


def test_data_exceeding_memory_limit_raises_before_loading(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="smaller --image-size"):
        load_dataset(write_class_directories(tmp_path / "data"), 1_000_000)
    np.savez_compressed("zeros.npz", x=np.zeros((100, 1000)), y=np.arange(100) % 2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e6))
    with pytest.raises(InputError, match="third of the available memory"):
        load_dataset("zeros.npz")


LABELS = np.array([0, 1, 2, 1, 0, 2])


@pytest.mark.parametrize("inputs", [lambda x: x, lambda x: x.transpose(0, 3, 1, 2), np.float64])
@pytest.mark.parametrize(
    "labels",
    [LABELS, LABELS[:, None], np.eye(3)[LABELS], LABELS * 5.0 - 1, np.array(list("abc"))[LABELS]],
)
def test_npz_layouts_and_label_encodings_load(inputs, labels):
    x = generate_pixels(6, 8, 9, 3)
    np.savez("data.npz", X_train=inputs(x), y_train=labels, x_test=inputs(x), Y_test=labels)
    data = load_dataset("data.npz")
    assert np.array_equal(data.train.inputs, x)
    assert np.array_equal(data.test.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {
                "x": generate_pixels(6, 4),
                "y": LABELS,
                "x_test": generate_pixels(6, 4),
                "y_test": LABELS + 1,
            },
            "class 3",
        ),
        (
            {
                "x": generate_pixels(6, 4),
                "y": LABELS,
                "x_val": generate_pixels(6, 4) / 255,
                "y_val": LABELS,
            },
            "same scaling",
        ),
        ({"x": 1e9 + generate_pixels(6, 4), "y": LABELS}, "Subtract its mean"),
        ({"arr_0": LABELS}, "it contains arr_0"),
        ({"x": generate_pixels(5, 4), "y": LABELS}, "x has 5 rows, but y has 6"),
        ({"x": generate_pixels(6, 4), "y": LABELS / 4}, "label per example"),
        ({"x": generate_pixels(6, 4), "y": LABELS * 0}, "one class"),
        ({"x": np.where(LABELS == 2, np.nan, 0)[:, None], "y": LABELS}, r"x\[2\] contains NaN"),
        ({"x": np.array([None] * 6), "y": LABELS}, r"x has dtype=object.*dtype=float"),
        (
            {"x": generate_pixels(6, 4), "y": LABELS, "x_test": generate_pixels(6, 4)},
            "x_test without its labels",
        ),
        (
            {
                "x": generate_pixels(6, 4),
                "y": LABELS,
                "x_test": generate_pixels(6, 5),
                "y_test": LABELS,
            },
            "shape",
        ),
    ],
)
def test_invalid_npz_error_names_cause(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_dataset("data.npz")


def test_label_noise_changes_only_training_labels():
    data = load_dataset("digits")
    clean, noisy = (build_splits(data, 0.1, noise, seed=3) for noise in (0, 0.4))
    assert get_split_sizes(noisy) == {"train": 1294, "validation": 144, "test": 359}
    assert (clean.train.labels != noisy.train.labels).sum() == round(0.4 * 1294)
    for name in ("validation", "test"):
        assert np.array_equal(clean.splits[name].labels, noisy.splits[name].labels)
    rows = [row.tobytes() for split in clean.splits.values() for row in split.inputs]
    assert len(set(rows)) == 1797
    assert np.ptp(np.bincount(clean.validation.labels)) <= 1
    assert get_split_sizes(build_splits(data, 0, 0, seed=3)) == {"train": 1438, "test": 359}
    assert get_split_sizes(subsample_dataset(data, 400)) == {"train": 400, "test": 359}


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("cat/first cat/second dog/first dog/second", "classes are ambiguous"),
        ("learn/cat learn/dog learn/fox check/cat check/dog", "classes are ambiguous"),
        ("learn/cat learn/dog holdout/cat", "classes are ambiguous"),
        ("cat dog test", "'cat' is not train, val or test"),
        ("bus car train/diesel train/steam", "'bus' is not train, val or test"),
        ("train/cat train/dog holdout/cat", "'holdout' is not train, val or test"),
        ("train/cat train/dog val/cat eval/cat", "both the validation split"),
        ("val/cat test/cat", "has no train directory"),
    ],
)
def test_ambiguous_layout_raises(tmp_path, directories, message):
    write_class_directories(tmp_path / "data", directories.split(), count=2)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "data")


def test_directory_without_images_beside_splits_is_ignored(tmp_path):
    write_class_directories(tmp_path / "data/train")
    (tmp_path / "data/annotations").mkdir()
    (tmp_path / "data/annotations/boxes.json").write_text("[]")
    assert load_dataset(tmp_path / "data").classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "names", ["x_dev y_dev", "eval_images eval_labels", "validation_data validation_targets"]
)
def test_npz_split_aliases_are_loaded(names):
    x = generate_pixels(6, 4)
    arrays = dict(zip(names.split(), (x, LABELS), strict=True))
    np.savez(
        "data.npz", x=x, y=LABELS, test_data=x, test_labels=LABELS, ids=LABELS, mean=x[:1], **arrays
    )
    assert get_split_sizes(load_dataset("data.npz")) == {"train": 6, "validation": 6, "test": 6}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_holdout": generate_pixels(3, 4)}, "x_holdout appears to contain examples"),
        ({"x_train": generate_pixels(6, 4)}, "x and x_train are both train inputs"),
        ({"y": np.array(list("abcabc"), dtype=object)}, r"y has dtype=object.*dtype=str"),
    ],
)
def test_npz_with_unusable_array_raises(arrays, message):
    np.savez("data.npz", **{"x": generate_pixels(6, 4), "y": LABELS} | arrays)
    with pytest.raises(InputError, match=message):
        load_dataset("data.npz")


def save_scaled_splits(inputs, scale_train, scale_test):
    labels = np.arange(len(inputs)) % 2
    x_train, x_test = scale_train(inputs[:-60]), scale_test(inputs[-60:])
    np.savez("data.npz", x_train=x_train, y_train=labels[:-60], x_test=x_test, y_test=labels[-60:])


SCALINGS = [lambda x: x, lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: (x - 128.0) / 40]


@pytest.mark.parametrize("shape", [(300, 8, 8), (300, 5)])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(range(4), 2)))
def test_differently_scaled_splits_raise(shape, first, second):
    save_scaled_splits(generate_pixels(*shape), SCALINGS[first], SCALINGS[second])
    with pytest.raises(InputError, match="same scaling"):
        load_dataset("data.npz")


@pytest.mark.parametrize(
    "sample",
    [
        lambda rng: rng.standard_cauchy((200, 1)),
        lambda rng: rng.lognormal(0, 3, (200, 3)),
        lambda rng: rng.random((200, 300)) < 0.02,
        lambda rng: np.column_stack([np.arange(200), rng.normal(size=(200, 2))]),
    ],
    ids=["outliers", "heavy tail", "sparse", "timestamp"],
)
def test_equally_scaled_splits_load(sample):
    for seed in range(5):
        save_scaled_splits(sample(np.random.default_rng(seed)), SCALINGS[0], SCALINGS[0])
        assert len(load_dataset("data.npz").test) == 60
