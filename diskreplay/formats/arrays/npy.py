"""NumPy's files as arrays that are read a few rows at a time."""

import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from zlib_ng import gzip_ng
from zlib_ng.zlib_ng import crc32

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import unpickler
from diskreplay.formats.arrays.lazy import (
    MAX_CHUNK_BYTES,
    Array,
    Lazy,
    Shape,
    check_claim,
    spooled,
    streamed,
)
from diskreplay.formats.arrays.memory import check_fits, is_gzip
from diskreplay.formats.ingest.table import Job

_PIECE_BYTES = 1 << 20
_MAX_DEFLATION = 1032


@contextmanager
def open_npz(path: Path, job: Job) -> Iterator[dict[str, Array]]:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise InvalidInput(
                "it starts as a zip archive but has no table of contents, so it is truncated or damaged. "
                "Download or save it again."
            ) from error
        _refuse_other_archives(archive.namelist())
        arrays: dict[str, Array] = {}
        for member in archive.infolist():
            if not member.filename.endswith(".npy") or member.filename.startswith("__MACOSX/"):
                job.skip(f"{member.filename}: not a NumPy array")
                continue
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidInput("it is not compressed as NumPy does it. Unzip it and import the folder.")
            raw = None
            if member.compress_type == zipfile.ZIP_STORED:
                # The content follows a header of 30 bytes, which ends with the lengths of two more fields.
                lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, member.header_offset + 26))
                raw = _Raw(file, member.header_offset + 30 + sum(lengths), member.file_size, member)
            name = member.filename.removesuffix(".npy")
            opener = partial(archive.open, member)
            arrays[name] = _array(name, opener, raw, member.file_size, member.compress_size, job)
        yield split_records(arrays)


def _refuse_other_archives(names: list[str]) -> None:
    """Name the zip files that are not NumPy's, which would otherwise seem empty."""
    if not names or any(name.endswith(".npy") for name in names):
        return
    if "xl/workbook.xml" in names or {"mimetype", "content.xml"} <= set(names):
        raise InvalidInput("it is a spreadsheet. Save the sheet as CSV in UTF-8.")
    raise InvalidInput("it is a zip archive of other files than NumPy arrays. Unzip it and import the folder.")


def is_npy(head: bytes) -> bool:
    """Whether these are the first bytes of a .npy file, or of one that is compressed with gzip."""
    with suppress(zlib.error):
        head = zlib.decompressobj(wbits=31).decompress(head, 6)
    return head.startswith(b"\x93NUMPY")


def read_npy(name: str, file: IO[bytes], job: Job) -> Array:
    size = os.fstat(file.fileno()).st_size
    if is_gzip(Path(file.name)):  # Its content's size is known only at its end, so the most that it can be is given.
        return _array(name, partial(gzip_ng.open, file.name), None, _MAX_DEFLATION * size, size, job)
    return _array(name, lambda: Path(file.name).open("rb"), _Raw(file, 0, size, None), size, size, job)


class _Raw:
    """Uncompressed bytes, read straight into their array. A zip member's checksum is checked along the way."""

    def __init__(self, file: IO[bytes], offset: int, size: int, member: zipfile.ZipInfo | None):
        self.file = file
        self.offset = offset
        self.size = size
        self.member = member
        self.checked = 0
        """How many bytes, from the start, `crc` covers."""
        self.crc = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        while self.member and self.checked < start:
            self.read(self.checked, min(start, self.checked + _PIECE_BYTES))
        content = np.empty(stop - start, np.uint8)
        if os.preadv(self.file.fileno(), [content.data], self.offset + start) < len(content):
            raise ValueError("the file ends early")
        if self.member and self.checked < stop:
            self.crc = crc32(content[self.checked - start :].data, self.crc)
            self.checked = stop
            if stop == self.size and self.crc != self.member.CRC:
                raise ValueError(f"{self.member.filename} fails its checksum")
        return content


def _array(name: str, opener: Callable[[], IO[bytes]], raw: _Raw | None, size: int, on_disk: int, job: Job) -> Array:
    with opener() as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
        header = file.tell()

    if dtype.hasobject and not job.allow_pickle:
        return np.broadcast_to(np.empty((), object), shape or (1,))
    if dtype.hasobject:
        check_fits(name, unpickler.MEMORY_PER_BYTE * size)
        with opener() as file:
            file.seek(header)
            return np.asarray(unpickler.load(file, size))
    if min(shape, default=0) < 0 or header + prod(shape) * dtype.itemsize > size:
        raise ValueError(f"{name} claims the shape {shape} but holds only {size - header:,} bytes")
    if max(dtype.itemsize, 0 if raw else prod(shape[2:]) * dtype.itemsize) > MAX_CHUNK_BYTES:
        raise InvalidInput(
            f"{name} has rows of more than {MAX_CHUNK_BYTES >> 20} MiB. Check that its first axis counts steps."
        )

    def rows_of(shape: Shape) -> Array:
        step = prod(shape[1:]) * dtype.itemsize

        def chunks() -> Iterator[np.ndarray]:
            with opener() as file:
                file.read(header)
                while content := file.read(max(1, _PIECE_BYTES // step) * step):
                    yield np.frombuffer(content, dtype).reshape(-1, *shape[1:])

        def read(start: int, stop: int) -> np.ndarray:
            assert raw
            return raw.read(header + start * step, header + stop * step).view(dtype).reshape(-1, *shape[1:])

        return Lazy(shape, dtype, read if raw else streamed(shape, dtype, chunks).read, rows_of)

    if not shape or not prod(shape) * dtype.itemsize:
        with opener() as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    array = rows_of(shape)
    check_claim(name, array, on_disk)
    if fortran and len(shape) > 1:
        return spooled(rows_of((prod(shape),))).reshape(shape, order="F")
    return array


def split_records(arrays: dict[str, Array]) -> dict[str, Array]:
    """Make an array of each field of the structured arrays.

    It is named as the field is. If any two would then share a name, all are named "array/field".
    """
    names = [field for name, array in arrays.items() for field in array.dtype.names or [name]]
    names_collide = len(set(names)) < len(names)
    split: dict[str, Array] = {}
    for name, array in arrays.items():
        if not array.dtype.names:
            split[name] = array
            continue
        records = spooled(array) if array.shape else np.asarray(array)
        prefix = f"{name}/" if names_collide else ""
        split |= {prefix + field: records[field] for field in array.dtype.names}
    if len(split) < len(names):
        raise InvalidInput("an array has the same name as a field of a structured array. Rename one.")
    return split
