"""Detection of splits whose inputs were scaled differently."""

import numpy as np

from flatstep.experiments.data.dataset import Array, Split, get_chunk_size

# In a sample from the same distribution, about 2 / (example count + 1) of the values are outside.
_MAX_OUTSIDE_FRACTION = 0.4
_MIN_REFERENCE_EXAMPLES, _SMALL_SAMPLE_MARGIN = 20, 50
_OUTLIER_FRACTION = 0.002
_MAX_FEATURE_COUNT = 64


def validate_same_scale(name: str, split: Split, train: Split) -> None:
    """Raise ValueError if most channels or columns have different ranges in the two splits."""
    train = train.select_examples(np.isin(train.labels, split.labels))
    values, train_values = _sample_values(split), _sample_values(train)
    comparable_count, mismatches = 0, []
    for feature, train_feature in zip(values, train_values, strict=True):
        # Zeros are the same in every scale, and can be most of the values.
        feature, train_feature = (f[f != 0] for f in (feature, train_feature))
        if min(feature.size, train_feature.size) == 0:
            continue
        comparable_count += 1
        if _exceeds_range(feature, train_feature, len(train)) or _exceeds_range(
            train_feature, feature, len(split)
        ):
            mismatches.append((*_compute_range(feature), *_compute_range(train_feature)))
    if len(mismatches) > comparable_count / 2:
        raise ValueError(
            "values range from {:.3g} to {:.3g} in {name}, but from {:.3g} to {:.3g} in the "
            "training inputs. Apply the same scaling to both".format(*mismatches[0], name=name)
        )


def _sample_values(split: Split) -> Array:
    """Return an array with one row of values per channel or column."""
    count = max(get_chunk_size(split.shape[1:]), 2 * _MIN_REFERENCE_EXAMPLES)
    inputs = split.read_inputs(np.random.default_rng(0).permutation(len(split))[:count])
    feature_count = inputs.shape[-1]
    return inputs.reshape(-1, feature_count).T[:: max(1, feature_count // _MAX_FEATURE_COUNT)]


def _compute_range(values: Array) -> tuple[float, float]:
    low, high = np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], method="nearest")
    return float(low), float(high)


def _exceeds_range(values: Array, reference: Array, example_count: int) -> bool:
    """Return whether many `values` are outside the range of `example_count` examples."""
    low, high = _compute_range(reference)
    if min(example_count, len(reference)) < _MIN_REFERENCE_EXAMPLES:
        # A few examples do not cover their range, and show only its order of magnitude.
        low = -(high := _SMALL_SAMPLE_MARGIN * max(-low, high))
    return bool(((values < low) | (values > high)).mean() > _MAX_OUTSIDE_FRACTION)
