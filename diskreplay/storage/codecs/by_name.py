"""The codecs by name. To add one, subclass `LosslessCodec` or `LossyCodec`, and list it in `CODECS`."""

from functools import cache
from importlib import import_module

from diskreplay.errors import InvalidInput
from diskreplay.storage.codecs.base import Codec, LosslessCodec

RAW = "raw"
"""Rows that are stored as they are. They have no packets, and so no `Codec`."""
CODECS = {
    "zstd": "diskreplay.storage.codecs.zstd.Zstd",
    "lz4": "diskreplay.storage.codecs.lz4.Lz4",
    "jpeg": "diskreplay.storage.codecs.jpeg.Jpeg",
    "h264": "diskreplay.storage.codecs.video.H264",
    "av1": "diskreplay.storage.codecs.video.Av1",
}
"""The class of each, which is imported on first use."""


@cache
def codec_named(name: str) -> Codec:
    """Return the codec for a name such as "lz4" or "jpeg:90". The text after a colon goes to its constructor.

    Raises:
        InvalidInput: There is no such codec, or it has no such option.
    """
    family, colon, option = name.partition(":")
    if family not in CODECS:
        raise InvalidInput(
            f"this release of diskreplay has no codec {name!r}. Its codecs are: {', '.join([RAW, *CODECS])}."
        )
    module, _, class_name = CODECS[family].rpartition(".")
    constructor = getattr(import_module(module), class_name)
    if not colon:
        return constructor()
    try:
        return constructor(option)
    except TypeError:
        raise InvalidInput(f"the codec {family} takes no option, and is given as {name!r}. Write {family!r}.") from None


def is_lossy(name: str) -> bool:
    return name != RAW and not isinstance(codec_named(name), LosslessCodec)


def lossless_codec(name: str) -> LosslessCodec:
    codec = codec_named(name)
    assert isinstance(codec, LosslessCodec)
    return codec
