"""Copy an HDF5 store. It is one object, so a changed one is sent whole, and an interrupted copy starts over."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from diskreplay.errors import StorageError
from diskreplay.integrations.remote import lineage
from diskreplay.integrations.remote.places import Local, Place, Remote, drafting, write_pieces
from diskreplay.progress import Progress
from diskreplay.storage import disk
from diskreplay.storage.hdf5.commit import Hdf5Commit
from diskreplay.store.store import open

PIECE_BYTES = 32 << 20
_HEAD_BYTES = 16 << 10
"""Any commit changes the file within so many bytes of its start."""


def copy_file(source: Hdf5Commit, target: Place, progress: Progress) -> None:
    if isinstance(target, Local):
        _copy_to_disk(source, target, progress)
    elif isinstance(target, Remote) and _is_due(source, target):
        target.stream((content for _, content in _pieces(source, target, progress)), source.head.end)


def _copy_to_disk(source: Hdf5Commit, target: Local, progress: Progress) -> None:
    path = target.path.resolve()
    with drafting(path) as draft, ExitStack() as stack:
        if lineage.existing(target):
            stack.enter_context(lineage.keeping_writers_out(target))
        if not _is_due(source, target):
            return
        try:
            disk.remove(draft)
            write_pieces(draft, _pieces(source, target, progress), source.head.end)
            if not source.head.current:
                open(draft, "a").close()  # shows the last commit to plain HDF5 readers too
            disk.replace(draft, path)
        finally:
            disk.remove(draft)
        disk.sync_path(path.parent)


def _is_due(source: Hdf5Commit, target: Place) -> bool:
    """Whether the target differs from the source. Raise if it must not be overwritten."""
    old = lineage.existing(target)
    if not isinstance(old, Hdf5Commit):
        if target.sizes() or (isinstance(target, Local) and target.path.exists()):
            raise lineage.occupied(target)
        return True
    lineage.shared_parts(source, old)  # This raises if the target has steps that the source lacks.
    ours = replace(lineage.at_rest(source.manifest), next_id=0)
    theirs = replace(lineage.at_rest(old.manifest), next_id=0)
    was_closed_since = source.head.current and not old.head.current
    is_cut_short = target.sizes().get("", 0) < old.head.end
    return ours != theirs or was_closed_since or is_cut_short


def _pieces(source: Hdf5Commit, target: Place, progress: Progress) -> Iterator[tuple[int, bytes]]:
    """Yield the file as it was at the commit. Committed rows never change, and rows after them are ignored."""
    end = source.head.end
    head_before = target.get("", _HEAD_BYTES)
    for start in range(0, end, PIECE_BYTES):
        stop = min(start + PIECE_BYTES, end)
        piece = bytearray(source.source.read("", start, stop))
        for offset, content in source.overwritten.items():
            low = max(start, offset)
            high = min(stop, offset + len(content))
            if low < high:
                piece[low - start : high - start] = content[low - offset : high - offset]
        yield start, bytes(piece)
        progress(stop, end)
    lineage.check_unreplaced(source)
    if target.get("", _HEAD_BYTES) != head_before:
        raise StorageError(f"{target} was changed by something else during the copy, and is left as it is. Try again.")
