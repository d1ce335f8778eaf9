"""Files of `torch.save`."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import unpickler
from diskreplay.formats.arrays.memory import check_fits
from diskreplay.formats.ingest.key_roles import PICKLE_ADVICE
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.tables import tables_of
from diskreplay.optional import require

SUFFIXES = (".pt", ".pth")
_OLD_SIGNATURE = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
"""Before version 1.6, PyTorch wrote a series of pickles, of which this is the first. Now it writes a zip archive."""
_OLD_PICKLES = 5


def recognises(path: Path, head: bytes) -> bool:
    if head.startswith(b"PK") and b"/data.pkl" in head and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return f"{_folder(archive)}/version" in archive.namelist()
    return head.startswith(_OLD_SIGNATURE)


def read(path: Path, job: Job) -> Iterator[Table]:
    content = _load_archive(path, job) if zipfile.is_zipfile(path) else _load_old_format(path)
    yield from tables_of(content, "PyTorch", job)


def _folder(archive: zipfile.ZipFile) -> str:
    return archive.namelist()[0].partition("/")[0]


def _load_archive(path: Path, job: Job) -> Any:
    with zipfile.ZipFile(path) as archive:
        folder = _folder(archive)
        if f"{folder}/constants.pkl" in archive.namelist():
            raise InvalidInput("it is a TorchScript model, not a dataset. Name the file that has the steps.")
        structure = archive.getinfo(f"{folder}/data.pkl")
        tensors = sum(member.file_size for member in archive.infolist())
        check_fits("a PyTorch file", tensors + unpickler.MEMORY_PER_BYTE * structure.file_size)
        with archive.open(structure) as file:
            if job.allow_pickle:
                return unpickler.load(file, structure.file_size, lambda key: archive.read(f"{folder}/data/{key}"))
            unpickler.check(file, structure.file_size)
    try:
        return require("torch", "torch").load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InvalidInput(
            f"it holds other objects than PyTorch's tensors and plain values. {PICKLE_ADVICE}"
        ) from error


def _load_old_format(path: Path) -> Any:
    torch = require("torch", "torch")
    if torch.__version__ < "2.6":  # its own type, which compares as a version
        raise InvalidInput(
            "it is in PyTorch's format from before version 1.6, in which weights_only can be made to run code until "
            "version 2.6. Upgrade PyTorch."
        )
    size = path.stat().st_size
    check_fits("a PyTorch file", size)
    with path.open("rb") as file:
        for _ in range(_OLD_PICKLES):
            unpickler.check(file, size)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InvalidInput(
            "it is in PyTorch's format from before version 1.6, and holds other objects than tensors and plain values. "
            "If you trust it, load it with torch.load and pass the result to import_data."
        ) from error
