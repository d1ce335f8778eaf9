"""What the codecs for cameras have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.storage.codecs.base import Codec
from diskreplay.storage.images import height_width_channels, is_picture
from diskreplay.storage.manifest import Field

Frames = tuple[bytes, ...]
"""All that it takes to decode one image: a key frame, and the frames from there up to the image's own."""

LONGEST_GROUP = 32
"""The most frames from one key frame to the next. A random row costs half a group of decoding."""


class LossyCodec(Codec):
    """Turns 8-bit images into frames and back. Images here are always (height, width, channels).

    The frames are those of a standard format, so they can come from a dataset or go to one as they are.
    storage/codecs/packets.py puts them into a shard's packets.
    """

    family: ClassVar[str]
    """The name without its option."""
    option_name: ClassVar[str]
    options: ClassVar[range]
    default_option: ClassVar[int]
    longest_side: ClassVar[int]
    usual_ratio: ClassVar[int]
    """About how many times smaller it makes a camera's image."""
    portion_rows: ClassVar[int]
    """How many images are worth one call to `encode`. Threads share out the calls."""

    def __init__(self, option: str | None = None):
        if option is not None and not (option.isascii() and option.isdecimal() and int(option[:9]) in self.options):
            raise InvalidInput(
                f"the codec {self.family} takes a {self.option_name} from {self.options[0]} to {self.options[-1]}, "
                f"and is given {option!r}. Write it like '{self.family}:{self.default_option}'."
            )
        self.has_option = option is not None
        self.option = self.default_option if option is None else int(option)

    @property
    def name(self) -> str:
        return f"{self.family}:{self.option}" if self.has_option else self.family

    @abstractmethod
    def encode(self, images: np.ndarray) -> list[Frames]:
        """Return the frames of each image. The first is a key frame."""

    @abstractmethod
    def decode(self, frames: Frames, stored_size: tuple[int, int], targets: Mapping[int, np.ndarray]) -> None:
        """Decode a group of frames, and fill `targets[n]` from the n-th, at the target's size.

        Raises:
            Undecodable: The frames do not give one image each, of the stored height and width.
        """

    def as_key_frame(self, frames: Frames) -> bytes:
        """Return one frame that has exactly the pixels of the last of these, and nothing of the others.

        Raises:
            Undecodable: The frames do not decode.
        """
        (frame,) = frames
        return frame

    def holds_later_images(self, frames: Frames) -> bool:
        """Whether these frames carry an image that is shown only after the last of them."""
        return False

    def zarr_codecs(self, row: Field) -> list[dict[str, Any]]:
        return [{"name": f"diskreplay.{self.family}"}]

    def refusal(self, row: Field) -> str | None:
        is_image = row.dtype == np.uint8 and len(row.shape) in (2, 3)
        if not is_image or height_width_channels(row.shape)[2] not in (1, 3):
            return f"that is {row.dtype} {row.shape}, and {self.family} holds only uint8 images with 1 or 3 channels"
        if max(row.shape) > self.longest_side:
            return f"that has shape {row.shape}, and {self.family} holds at most {self.longest_side} pixels a side"
        return None

    def is_meant_for(self, row: Field) -> bool:
        """Only colour images: a grey one may as well be a mask of labels."""
        return self.refusal(row) is None and is_picture(row) and height_width_channels(row.shape)[2] == 3


def grouped(packets: Iterable[bytes], is_key: Iterable[bool]) -> list[Frames]:
    """Give each packet of a video its frames.

    Raises:
        ValueError: The first is no key frame, or key frames are too far apart.
    """
    rows: list[Frames] = []
    for packet, starts_group in zip(packets, is_key, strict=True):
        if not starts_group and not rows:
            raise ValueError("the video does not start with a key frame")
        rows.append((packet,) if starts_group else (*rows[-1], packet))
        if len(rows[-1]) > LONGEST_GROUP:
            raise ValueError(f"the video's key frames are more than {LONGEST_GROUP} frames apart")
    return rows
