"""confusion.json: the predictions of a run's final weights on the test split."""

from collections import Counter
from collections.abc import Iterable

import msgspec


class Confusion(msgspec.Struct, frozen=True):
    """A sparse confusion matrix.

    Attributes:
        classes: The class names.
        counts: Triples of (true class index, predicted class index, example count). The index
            ``len(classes)`` stands for all logits that belong to no class.
    """

    classes: list[str]
    counts: list[tuple[int, int, int]]

    def __post_init__(self) -> None:
        class_count = len(self.classes)
        for true, predicted, count in self.counts:
            if not (0 <= true < class_count and 0 <= predicted <= class_count and count > 0):
                raise ValueError(f"counts contains the invalid entry {true, predicted, count}")

    @classmethod
    def from_predictions(
        cls, classes: list[str], labels: Iterable[int], predictions: Iterable[int]
    ) -> "Confusion":
        """Count the pairs of a label and a prediction."""
        pairs = Counter(zip(labels, (min(p, len(classes)) for p in predictions), strict=True))
        return cls(classes, [(*pair, count) for pair, count in sorted(pairs.items())])
