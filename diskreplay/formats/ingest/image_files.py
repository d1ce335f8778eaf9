"""Turn columns of JPEG or PNG files into images, whether a row holds a file's bytes or its name."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.lazy import Array, Lazy, as_text, chunks_of, is_text, mapped
from diskreplay.formats.ingest.assignment import Named
from diskreplay.formats.ingest.key_roles import OBSERVED, map_option
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.tree import Key, name_of


def load(named: Named, job: Job) -> Named:
    """Give the table its images, in red, green and blue. Nothing but each column's first is decoded yet."""
    channels = job.channels or named.table.channels
    images: dict[Key, Array] = {}
    for key, array in named.arrays.items():
        name = named.names[key]
        files = array if media.holds_files(array) else _named_files(named, key, job)
        if files is not None:
            images[key] = media.decoded(files, reverse_channels=channels == "bgr", name=name)
        elif isinstance(array, media.Footage | media.Decoded):
            job.decodes_images = True
            if job.channels == "bgr" and array.shape[3:] == (3,):
                images[key] = mapped(array, lambda rows: rows[..., ::-1], array.shape[1:])
    if not images:
        return named
    job.decodes_images = True
    job.chose(f"--channels {channels}")
    if not job.channels:
        order, other = ("red, green, blue", "bgr") if channels == "rgb" else ("blue, green, red", "rgb")
        job.assume(f"the encoded images hold {order} (if red and blue come out swapped, pass --channels {other})")
    table = replace(named.table, arrays=named.table.arrays | {named.names[key]: each for key, each in images.items()})
    return Named(table, named.arrays | images, named.names)


def _named_files(named: Named, key: Key, job: Job) -> Array | None:
    """Return the content of the files that a column names, if it is an observation or the user has mapped it."""
    names = named.arrays[key]
    name = named.names[key]
    if len(names.shape) != 1 or not _names_images(names):
        return None
    first = str(as_text(names[:1])[0])
    if key[0] not in OBSERVED and not job.mentions(name):
        job.assume(f"{name} is text (to load the images that it names, pass {map_option(f'observation/{name}', name)})")
        return None
    if job.folder is None:
        raise InvalidInput(f"{name} names image files, such as {first}. Load them, or import the table from its file.")
    folder = _Folder(job.folder)
    is_caption = len(key) > 1 and named.table.episode is not None and not job.mentions(name)
    if is_caption and folder.find(first) is None:
        return None
    job.names_images = True

    def read(start: int, stop: int) -> np.ndarray:
        contents = []
        for row, text in enumerate(as_text(names[start:stop]).tolist(), start + 1):
            file = folder.find(text)
            if file is None:
                advice = "" if name_of(key) in OBSERVED else f", or leave the column out: {map_option('skip', name)}"
                raise InvalidInput(
                    f"the image {text!r}, which {name} names in row {row:,} of the data, is not in {job.folder}. "
                    f"Put it there, or remove that row{advice}."
                )
            contents.append(file.read_bytes())
        return np.fromiter(contents, object, len(contents))

    return Lazy(names.shape, np.dtype(object), read)


def fingerprint(tables: Iterable[Table], root: Path) -> bytes:
    """Digest the image files that any column names, so that the result does not depend on which are mapped."""
    digest = xxhash.xxh3_128()
    folder = _Folder(root)
    for table in tables:
        for names in table.arrays.values():
            if _names_images(names):
                for text in chain.from_iterable(as_text(chunk).ravel().tolist() for chunk in chunks_of(names)):
                    file = folder.find(text)
                    digest.update(xxhash.xxh3_128_digest(file.read_bytes() if file else b""))
    return digest.digest()


def _names_images(array: Array) -> bool:
    has_rows = is_text(array) and len(array.shape) > 0 and 0 not in array.shape
    return has_rows and any(map(media.is_image_name, as_text(array[:1]).ravel().tolist()))


class _Folder:
    """Finds files by paths that may have been written on another machine. Nothing outside the folder is found."""

    def __init__(self, root: Path):
        self._root = root.resolve()
        self._folders: dict[tuple[str, ...], Path] = {}

    def find(self, text: str) -> Path | None:
        *parts, name = re.split(r"[/\\]+", text.strip())
        written = tuple(parts)
        if written not in self._folders:
            self._folders[written] = self._folder_for(written, name)
        file = self._folders[written] / name
        return file if file.is_file() and file.resolve().is_relative_to(self._root) else None

    def _folder_for(self, written: tuple[str, ...], name: str) -> Path:
        """Take the longest end of the path that is a folder here. A bare name may also be one folder down."""
        for start in range(len(written)):
            folder = self._root.joinpath(*written[start:])
            if "" not in written[start:] and ".." not in written[start:] and folder.is_dir():
                return folder
        if written or (self._root / name).is_file():
            return self._root
        holders = [child for child in sorted(self._root.iterdir()) if (child / name).is_file()]
        if len(holders) > 1:
            raise InvalidInput(
                f"{name} is in both {holders[0].name} and {holders[1].name}. Write each image's folder before its name."
            )
        return holders[0] if holders else self._root
