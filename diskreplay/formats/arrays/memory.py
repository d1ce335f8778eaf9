"""The check that formats which cannot be read in parts make before they load anything."""

import resource
from pathlib import Path

import humanize
from zlib_ng import gzip_ng

from diskreplay.errors import InvalidInput

SMALLER_PIECES = "Import it with more memory, or save it in several files, or as HDF5 or .npz, which are read in parts."
GZIP_SIGNATURE = b"\x1f\x8b"
_ALWAYS_FITS = 64 << 20


def available_bytes() -> int:
    """Return what the machine has free, or less if this process has a limit."""
    import psutil

    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", used.rss))):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            room.append(max(0, limit - taken))
    return int(min(room))


def check_fits(what: str, needed: int) -> None:
    """Refuse to load `what` if it would take more memory than is available."""
    if needed <= _ALWAYS_FITS:
        return
    available = available_bytes()
    if needed > available:
        raise InvalidInput(
            f"{what} has to be loaded whole, which takes at least {humanize.naturalsize(needed)} of memory, and "
            f"{humanize.naturalsize(available)} is available. {SMALLER_PIECES}"
        )


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == GZIP_SIGNATURE


def loadable_size(what: str, path: Path, memory_per_byte: int) -> int:
    """Return the size of a file's content, which may be compressed with gzip. Refuse one that would not fit.

    A gzip file's trailer has the size only modulo 4 GiB, and only for the last member, so the content is counted.
    """
    size = path.stat().st_size
    if is_gzip(path):
        limit = max(available_bytes(), _ALWAYS_FITS) // memory_per_byte
        size = 0
        with gzip_ng.open(path) as file:
            while size <= limit and (piece := file.read(1 << 20)):
                size += len(piece)
    check_fits(what, size * memory_per_byte)
    return size
