"""Every byte that an output holds, with whatever is packed, compressed or encoded inside it opened too."""

import base64
import io
import re
import zipfile
from contextlib import suppress

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import zstandard
from PIL import Image

_GREY_STEP = 40
"""Decoded video is rounded to multiples of this, which undoes a lossy codec's error on a plain image."""


def everything_in(path):
    """Yield strings of bytes for a file, or for the files of a folder and their names."""
    for file in (path, *path.rglob("*")):
        yield str(file.relative_to(path)).encode()
        if file.is_file():
            yield from unpacked(file.read_bytes())


def unpacked(content):
    yield content
    for opener in _zip, _hdf5, _parquet, _video, _zstd, _png, _base64:
        for inner in opener(content):
            yield from unpacked(inner)


def _zip(content):
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield from map(archive.read, archive.namelist())


def _hdf5(content):
    """A dataset's chunks may lie apart in the file."""
    if content.startswith(b"\x89HDF"):
        with h5py.File(io.BytesIO(content)) as file:
            nodes = []
            file.visititems(lambda _, node: nodes.append(node))
            yield from (np.asarray(node).tobytes() for node in nodes if isinstance(node, h5py.Dataset))


def _parquet(content):
    if content.startswith(b"PAR1"):
        file = pq.ParquetFile(io.BytesIO(content))
        yield from (file.metadata.metadata or {}).values()
        for column in file.read().columns:
            yield from (buffer.to_pybytes() for chunk in column.chunks for buffer in chunk.buffers() if buffer)


def _video(content):
    if content[4:8] == b"ftyp":
        with av.open(io.BytesIO(content)) as video:
            for frame in video.decode(video=0):
                levels = (frame.to_ndarray(format="rgb24") / _GREY_STEP).round()
                yield (levels * _GREY_STEP).astype(np.uint8).tobytes()


def _zstd(content):
    for start in _starts_of(b"\x28\xb5\x2f\xfd", content):
        with suppress(zstandard.ZstdError):  # other bytes may look like the start of a frame
            yield zstandard.ZstdDecompressor().decompressobj().decompress(content[start:])


def _png(content):
    for start in _starts_of(b"\x89PNG\r\n\x1a\n", content):
        with suppress(OSError, SyntaxError):  # inside compressed bytes, only an image's start may be readable
            yield Image.open(io.BytesIO(content[start:])).convert("RGB").tobytes()


def _base64(content):
    """These are how the starts of a zstd frame and of a PNG file are spelled."""
    for text in re.findall(rb"(?:KLUv/|iVBORw)[A-Za-z0-9+/]+", content):
        yield base64.b64decode(text[: len(text) - (len(text) % 4 == 1)] + b"==")


def _starts_of(magic, content):
    return [found.start() for found in re.finditer(re.escape(magic), content)]
