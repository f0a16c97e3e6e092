import numpy as np
import pytest
import torch
from support.files import generate_pixels

from flatstep import Settings
from flatstep.experiments.data.augmentation import Augmentation
from flatstep.experiments.data.batching import BatchTransform, compute_batch_slices
from flatstep.experiments.data.dataset import Split
from flatstep.experiments.data.normalization import Normalization


def augment_images(images, normalization=None, output_size=None, **options):
    """Return NHWC inputs, the targets and the sampled parameters. Labels are the row indices."""
    count, *size, channels = images.shape
    augmentation = Augmentation(Settings(**options), tuple(size), output_size or tuple(size))
    normalization = normalization or Normalization([0] * channels, [1] * channels)
    transform = BatchTransform(augmentation, normalization, torch.device("cpu"))
    transform.logit_count = count
    parameters = augmentation.sample_parameters(count, torch.Generator().manual_seed(0))
    inputs, targets = transform(torch.from_numpy(images), torch.arange(count), parameters)
    return inputs.movedim(1, -1).numpy(), targets, parameters


def test_crop_and_flip_match_numpy():
    images = generate_pixels(600, 16, 24, 3)
    normalization = Normalization([1, 2, 3], [2, 2, 4])
    inputs, _, parameters = augment_images(images, normalization, augment="crop-flip")
    assert len(parameters["crop"].unique(dim=0)) == 5 * 5 * 2
    for image, (top, left, is_flipped), actual in zip(
        images, parameters["crop"], inputs, strict=True
    ):
        crop = np.pad(image, [(2, 2), (2, 2), (0, 0)])[top : top + 16, left : left + 24]
        expected = ((crop[:, ::-1] if is_flipped else crop) - np.array([1, 2, 3])) / [2, 2, 4]
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("augment", "flip_fraction"), [("resized-crop", 0), ("resized-crop-flip", 0.5)]
)
def test_resized_crop_samples_regions_inside_the_image(augment, flip_fraction):
    coordinates = np.stack(np.meshgrid(np.arange(100), np.arange(80)), 2).astype(np.uint8)
    inputs, _, _ = augment_images(np.stack([coordinates] * 400), None, (20, 25), augment=augment)
    assert inputs.shape == (400, 20, 25, 2)
    x_steps, y_steps = np.diff(inputs[:, 0, :, 0]), np.diff(inputs[:, :, 0, 1])
    # Sampling beyond the border would repeat a coordinate. Bicubic weights deviate by up to 0.05.
    assert max(np.ptp(steps, axis=1).max() for steps in (x_steps, y_steps)) < 0.25
    areas = (abs(x_steps.mean(1)) * y_steps.mean(1) / 16).round(2)
    assert 0.5 <= areas.min() < 0.53
    assert 0.9 < areas.max() <= 1
    assert (x_steps[:, 0] < 0).mean() == pytest.approx(flip_fraction, abs=0.07)


def test_cutout_erases_one_square_with_the_given_probability():
    images = np.ones((500, 16, 20, 1), np.uint8)
    inputs, _, _ = augment_images(images, cutout=6, cutout_probability=0.3)
    is_erased = inputs[..., 0] == 0
    heights, widths = is_erased.any(2).sum(1), is_erased.any(1).sum(1)
    assert np.array_equal(is_erased.sum((1, 2)), heights * widths)
    assert set(heights) == set(widths) == {0, 3, 4, 5, 6}
    assert (heights > 0).mean() == pytest.approx(0.3, abs=0.06)


def test_mixup_blends_inputs_and_targets_with_the_same_weights():
    images = generate_pixels(2000, 2, 2, 1)
    inputs, targets, _ = augment_images(images, mixup=1)
    assert np.allclose(inputs, np.tensordot(targets.numpy(), images, 1), atol=1e-3)
    assert targets.diagonal().mean() == pytest.approx(0.75, abs=0.02)  # the maximum of U and 1 - U


@pytest.mark.parametrize("shape", [(700, 32, 24, 3), (50, 4)])
def test_normalization_matches_numpy_on_selected_rows(shape):
    inputs = generate_pixels(*shape) + np.float32(1e6)
    inputs[..., 0] = 7
    actual = Normalization.from_split(
        Split(inputs, np.zeros(len(inputs))).select_examples(np.s_[::2])
    )
    rows = inputs[::2].reshape(-1, shape[-1]).astype(float)
    assert actual.mean == pytest.approx(rows.mean(0), rel=1e-12)
    assert actual.std == pytest.approx([1, *rows.std(0)[1:]], rel=1e-10)


@pytest.mark.parametrize(
    ("count", "size", "world_size", "expected"),
    [
        (9, 4, 1, [4, 5]),
        (10, 4, 1, [4, 4, 2]),
        (3, 128, 1, [3]),
        (256, 128, 1, [128, 128]),
        (257, 128, 1, [128, 65, 64]),
        (159, 128, 1, [80, 79]),
        (160, 128, 1, [128, 32]),
        (17, 8, 4, [8, 9]),
        (3, 1, 1, [1, 1, 1]),
    ],
)
def test_last_batch_is_not_too_small(count, size, world_size, expected):
    batches = [range(count)[rows] for rows in compute_batch_slices(count, size, world_size)]
    assert list(map(len, batches)) == expected
    assert [row for batch in batches for row in batch] == list(range(count))
