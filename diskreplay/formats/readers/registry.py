"""Find the datasets under a path, choose a reader for each, and fingerprint its content."""

import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

import xxhash

from diskreplay.errors import InvalidInput, NotFound
from diskreplay.formats.arrays.memory import GZIP_SIGNATURE
from diskreplay.formats.arrays.whole_files import refuse_lfs_pointer
from diskreplay.formats.bags import reader as bags
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import (
    arrow,
    csv,
    diffusion_policy,
    donkey_car,
    dreamer,
    hdf5,
    json,
    lerobot,
    minari,
    npz,
    parquet,
    pickle,
    pytorch,
    rlds,
    torchrl,
)
from diskreplay.formats.sidecar.export_files import SIDECAR_FILE, members_fingerprint
from diskreplay.storage.kinds import is_store
from diskreplay.tree import MAX_DEPTH


class FormatReader(Protocol):
    """What a format's module provides."""

    def recognises(self, path: Path, head: bytes) -> bool:
        """Say cheaply whether this is its format. `head` is a file's first kilobyte, and empty for a folder."""

    def read(self, path: Path, job: Job) -> Iterator[Table]:
        """Yield the tables in order. Each is read to its end before the next is asked for."""


READERS: list[FormatReader] = [
    minari,
    lerobot,
    diffusion_policy,
    donkey_car,
    dreamer,
    rlds,
    torchrl,
    bags,
    hdf5,
    parquet,
    arrow,
    pytorch,
    pickle,
    npz,
    json,
    csv,
]
"""The first that recognises a path reads it."""

_SUFFIXES_BY_RANK = (
    (".npz", ".h5", ".hdf5", ".hdf", ".parquet", ".zarr.zip", *bags.SUFFIXES),
    (".csv", ".tsv"),
    (*pickle.SUFFIXES, *arrow.SUFFIXES),
    pytorch.SUFFIXES,
    json.LINES_SUFFIXES,
    json.SUFFIXES,
)
"""A folder's data is its files of the first rank that it has. The others are usually logs, models and settings."""
_KNOWN = (
    ".npz, HDF5, Zarr, Parquet, Arrow, CSV (named .csv or .tsv), JSON, pickle, PyTorch, TorchRL, RLDS, Minari, "
    "LeRobot, a ROS bag or MCAP"
)


def datasets(path: Path, job: Job, *, besides: Path | None = None) -> list[Path]:
    """Return `path` itself if it is one dataset, or those in the folder, in the order of the numbers in their names."""
    if not path.exists():
        raise NotFound(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        return [path]
    seen = {besides.resolve()} if besides else set()
    found = list(_walk(path, job, seen, depth=0))
    if not found:
        raise InvalidInput(f"{path} holds no dataset. Name a folder or a file in one of these formats: {_KNOWN}.")
    best = min(rank for _, rank in found)
    for file, rank in found:
        if rank > best and file.suffix.lower() in (".csv", ".tsv"):
            job.skip(f"{file.name}: a table beside array files is taken for a log; name it to import it")
        elif rank > best:
            job.skip(f"{file.suffix} files: not read as data beside the other files; name them to import them")
    return [file for file, rank in found if rank == best]


def _walk(folder: Path, job: Job, seen: set[Path], depth: int) -> Iterator[tuple[Path, int]]:
    """Yield each file that may be data, and each folder that is one dataset, with its rank."""
    if depth > MAX_DEPTH:
        raise InvalidInput(f"{folder} is more than {MAX_DEPTH} folders deep. Name a folder closer to the data.")
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if is_store(folder) or exported_episodes(folder) or any(reader.recognises(folder, b"") for reader in READERS):
        yield folder, 0
        return
    for child in sorted(folder.iterdir(), key=_natural):
        if child.name.startswith((".", "__MACOSX")):
            continue
        if child.is_dir():
            yield from _walk(child, job, seen, depth + 1)
            continue
        ranks = [rank for rank, suffixes in enumerate(_SUFFIXES_BY_RANK) if child.name.lower().endswith(suffixes)]
        if not ranks:
            kind = f"{child.suffix} files" if child.suffix else child.name
            job.skip(f"{kind}: not read as data")
        elif child.suffix == ".npz" or child.resolve() not in seen:  # an HDF5 file may be the store itself
            yield child, ranks[0]


def exported_episodes(folder: Path) -> list[Path]:
    """The files of our own export with a file an episode. They are one dataset as long as its sidecar is there."""
    return sorted(folder.glob("[!.]*.npz"), key=_natural) if (folder / SIDECAR_FILE).is_file() else []


def _natural(path: Path) -> list[str | int]:
    """A key that sorts "run2" before "run10"."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", path.name))]


def reader_of(path: Path) -> FormatReader:
    """Choose the reader for a file or a folder, or say what it is if there is none."""
    head = b""
    if path.is_file():
        refuse_lfs_pointer(path, "it")
        with path.open("rb") as file:
            head = file.read(1024)
    elif not path.is_dir():
        raise InvalidInput("it is not a file or a folder. Save the data to a file first.")
    if path.is_file() and not head:
        raise InvalidInput("it is empty. Check that the download, or whatever wrote it, finished.")
    if head.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        raise InvalidInput("it is a web page, not the data. Download it again from a direct link.")
    for reader in READERS:
        if reader.recognises(path, head):
            return reader
    if head.startswith(GZIP_SIGNATURE):
        raise InvalidInput("it is compressed with gzip. Unpack it first.")
    raise InvalidInput(f"its content is in none of the formats that import: {_KNOWN}. Check the file, or convert it.")


def fingerprint(path: Path) -> bytes:
    """Digest a dataset's content, whatever its name. A .npz lists a checksum of each array, so it is not read."""
    digest = xxhash.xxh3_128()
    if path.suffix == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return members_fingerprint(archive.infolist()).encode()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        inside = file.relative_to(path)
        # Zarr's own files are the only hidden ones that belong to the data.
        is_hidden = any(part.startswith(".") and not part.startswith(".z") for part in inside.parts)
        if file.is_file() and not is_hidden:
            digest.update(bytes(inside))
            with file.open("rb", buffering=0) as content:
                for piece in iter(partial(content.read, 1 << 18), b""):
                    digest.update(piece)
    return digest.digest()
