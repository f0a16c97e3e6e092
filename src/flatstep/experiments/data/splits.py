"""Split names, stratified splitting, subsampling and label noise."""

import re
from dataclasses import replace

import numpy as np

from flatstep.engine.rng_state import derive_seed
from flatstep.errors import InputError
from flatstep.experiments.data.dataset import Dataset, Split

_TEST_FRACTION = 0.2
_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<validation>val(?:id(?:ation)?)?|eval(?:uation)?|dev))(?:data|images)?(?:set)?"
)


def infer_split(name: str) -> str | None:
    """Return the split that a word of `name` denotes, as in seg_train or testData; or None."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    matches = (_SPLIT_WORD.fullmatch(word.lower()) for word in words)
    return next((match.lastgroup for match in matches if match), None)


def is_held_out_name(name: str) -> bool:
    """Return whether all of `name` denotes a validation or test split, unlike test_tube."""
    match = _SPLIT_WORD.fullmatch(re.sub("[^a-z]", "", name.lower()))
    return bool(match and not match["train"])


def ensure_test_split(data: Dataset) -> Dataset:
    """Hold out a test split if `data` has none. The split is independent of the run's seed."""
    if data.test is not None:
        return data
    train, test = _split_stratified(data.train, _TEST_FRACTION, derive_seed("test"))
    if test is None:
        raise InputError("Cannot hold out a test split: no class has more than one example.")
    return replace(data, train=train, test=test)


def subsample_dataset(data: Dataset, max_examples: int | None) -> Dataset:
    """Reduce each split to `max_examples` examples, independently of the run's seed."""
    subsampled = {
        name: _split_stratified(split, 1 - max_examples / len(split), derive_seed("examples"))[0]
        for name, split in data.splits.items()
        if max_examples is not None and max_examples < len(split)
    }
    return replace(data, **subsampled)  # type: ignore[arg-type]


def build_splits(data: Dataset, validation: float | None, label_noise: float, seed: int) -> Dataset:
    """Hold out the fraction `validation`, then add label noise to the remaining training data."""
    if validation is not None:
        train, held_out = _split_stratified(data.train, validation, derive_seed(seed, "validation"))
        data = replace(data, train=train, validation=held_out)
    rng = np.random.default_rng(derive_seed(seed, "label noise"))
    labels, class_count = data.train.labels.astype(np.int64), len(data.classes)
    indices = rng.permutation(len(labels))[: round(label_noise * len(labels))]
    labels[indices] = (labels[indices] + rng.integers(1, class_count, len(indices))) % class_count
    return replace(data, train=replace(data.train, labels=labels))


def _split_stratified(split: Split, fraction: float, seed: int) -> tuple[Split, Split | None]:
    """Return the remaining and the held-out examples. Each class retains at least one example."""
    if fraction == 0:
        return split, None
    permutation = np.random.default_rng(seed).permutation(len(split))
    indices_by_class = permutation[np.argsort(split.labels[permutation], kind="stable")]
    counts = np.bincount(split.labels)
    index_in_class = np.arange(len(split)) - np.repeat(counts.cumsum() - counts, counts)
    quantiles = (index_in_class + 0.5) / np.repeat(counts, counts)
    is_eligible = index_in_class < np.repeat(counts - 1, counts)
    candidates = indices_by_class[is_eligible][np.argsort(quantiles[is_eligible], kind="stable")]
    mask = np.zeros(len(split), dtype=bool)
    mask[candidates[: max(1, round(fraction * len(split)))]] = True
    return (
        (split.select_examples(~mask), split.select_examples(mask)) if mask.any() else (split, None)
    )
