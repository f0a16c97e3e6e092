"""The format of decoded image files. Importing this module does not import torch."""

import math
from dataclasses import dataclass
from typing import Literal

DECODER_VERSION = 2


@dataclass(frozen=True)
class ImageFormat:
    """How image files are decoded. The field names are keys in run.json.

    Attributes:
        channels: 1 for grayscale, or 3 for RGB.
        white_level: The value that maps to 255 in images of more than 8 bits, if there are any.
        dtype: "float32" if rounding to "uint8" would lose the contrast of such an image.
        version: Version 1, which runs of format 1 use, always has a white background and "uint8",
            and infers the size before EXIF rotation.
    """

    width: int
    height: int
    channels: int = 1
    white_level: float | None = None
    dtype: Literal["uint8", "float32"] = "uint8"
    version: int = DECODER_VERSION

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one decoded image."""
        return self.height, self.width, self.channels

    @property
    def nbytes(self) -> int:
        """The size of one decoded image."""
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 1)
