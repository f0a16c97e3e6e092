import shutil
import struct
import tracemalloc
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.files import generate_pixels, write_class_directories

from flatstep import InputError, Settings, train
from flatstep.experiments.data import load_dataset

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def load_images(save_image, suffix, image_size=None):
    """Write two classes with `save_image(path, index)`, and return the decoded training inputs."""
    for split in ("train", "test"):
        for index in range(4):
            path = Path("data", split, "ab"[index // 2], f"{index}{suffix}")
            path.parent.mkdir(parents=True, exist_ok=True)
            save_image(path, index)
    return load_dataset("data", image_size).train.inputs


def write_16_bit_png(path, values):
    """Write gray with alpha, RGB or RGBA, which Pillow cannot write."""
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def add_hot_pixel(values, index):
    values = values.copy()
    values[0, 0] = 65535 * (index == 0)
    return values


@pytest.mark.parametrize(
    "convert",
    [
        lambda index: np.float32(RAMP * 1.02),
        lambda index: np.float32(RAMP * 80 - 80),
        lambda index: np.float32(RAMP * 1e-4),
        lambda index: np.uint16(30_000 + RAMP * 500),
        lambda index: np.uint16(RAMP * (65535 if index else 300)),
        lambda index: add_hot_pixel(np.uint16(RAMP * 600), index),
        lambda index: np.int32(RAMP * 3000 - 1000),
    ],
    ids=["above 1", "negative", "tiny", "offset", "one dim image", "hot pixel", "signed"],
)
def test_high_bit_depth_images_keep_their_values(convert):
    decoded = load_images(lambda path, i: Image.fromarray(convert(i)).save(path), ".tif")
    expected = np.stack(list(map(convert, range(4))))[..., None]
    np.testing.assert_allclose(decoded / abs(decoded).max(), expected / abs(expected).max(), 1e-5)


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_16_bit_color_images_keep_their_low_bytes(channels):
    values = np.random.default_rng(0).integers(1024, size=(16, 16, channels))
    color_count = 1 if channels == 2 else 3
    values[..., color_count:] = 65535
    decoded = load_images(lambda path, _: write_16_bit_png(path, values), ".png")
    np.testing.assert_allclose(decoded[0] * 1023 / 255, values[..., :color_count], atol=1e-3)


@pytest.mark.parametrize(
    ("other", "message"),
    [(np.uint8(RAMP * 255), "one bit depth"), (np.float32(RAMP * np.nan), "contains NaN")],
)
def test_float_images_with_incompatible_image_raise(other, message):
    def save_image(path, index):
        Image.fromarray(other if index == 3 else np.float32(RAMP - 1)).save(path)

    with pytest.raises(InputError, match=rf"3\.tif.*{message}"):
        load_images(save_image, ".tif")


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_shapes_on_transparent_background_are_visible(mode):
    def save_image(path, index):
        image = Image.new("RGBA", (16, 16), (255, 255, 255, 0))
        image.paste(["white", "#f0f0f0", "black", "gray"][index], (4, 4, 12, 12))
        image.convert(mode).save(path)

    decoded = load_images(save_image, ".png").astype(int)
    assert abs(decoded[:, 8, 8] - decoded[:, 0, 0]).min() > 100


def test_default_size_follows_exif_rotation():
    exif = Image.Exif()
    exif[0x0112] = 8
    decoded = load_images(lambda path, _: Image.new("L", (24, 8)).save(path, exif=exif), ".jpg")
    assert decoded.shape == (4, 24, 8, 1)


def test_one_late_color_image_keeps_all_channels(tmp_path):
    root = tmp_path / "data/train"
    for name in "ab":
        (root / name).mkdir(parents=True)
        for index in range(40):
            Image.new("L", (4, 4), index).save(root / name / f"{index:02}.png")
    Image.new("RGB", (4, 4), "red").save(root / "b/39.png")
    shutil.copytree(root, tmp_path / "data/test")
    expected = [[index] * 3 for index in [*range(40), *range(39)]] + [[255, 0, 0]]
    assert load_dataset(tmp_path / "data").train.inputs[:, 0, 0].tolist() == expected


def test_insufficient_disk_space_raises_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    with pytest.raises(InputError, match=r"10 images of 16×16 .* disk space .*FLATSTEP_CACHE"):
        load_dataset(write_class_directories(tmp_path / "data"))
    assert sum(path.stat().st_size for path in (tmp_path / "cache/decoded").iterdir()) == 0


def test_unwritable_cache_decodes_to_temporary_file(tmp_path, monkeypatch):
    root = write_class_directories(tmp_path / "data")
    expected = load_dataset(root).checksum
    Path("file").touch()
    monkeypatch.setenv("FLATSTEP_CACHE", "file/cache")
    assert load_dataset(root).checksum == expected


def test_training_does_not_copy_the_images_into_memory(tmp_path):
    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(200):
            Image.fromarray(generate_pixels(2, 2, 3)).save(f"data/{name}/{index}.png")
    Path("pooling.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))"
    )
    settings = Settings(data="data", model="pooling:build", epochs=1, batch_size=4, augment="none")
    train(settings)  # imports modules, whose allocations would be counted
    tracemalloc.start()
    train(Settings(**settings.changed(), image_size=224))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.15 * 400 * 224 * 224 * 3
