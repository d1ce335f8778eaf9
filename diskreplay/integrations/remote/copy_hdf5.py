"""Copy an HDF5 store. It is one object, so a changed one is sent whole, and an interrupted copy starts over."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from diskreplay.errors import StorageError
from diskreplay.integrations.remote import lineage
from diskreplay.integrations.remote.places import Local, Place, Remote, drafting, overlaid, write_pieces
from diskreplay.progress import Progress
from diskreplay.storage import disk
from diskreplay.storage.hdf5.backend import as_closed
from diskreplay.storage.hdf5.commit import Hdf5Commit

PIECE_BYTES = 32 << 20
_HEAD_BYTES = 16 << 10
"""Any commit changes the file within so many bytes of its start."""


def copy_file(source: Hdf5Commit, target: Place, progress: Progress) -> None:
    head, documents = source.head, source.overwritten
    if not head.current:
        head, documents = as_closed(source, source.manifest.at_rest())
    pieces = _pieces(source, documents, head.end, target, progress)
    if isinstance(target, Local):
        _copy_to_disk(source, target, pieces, head.end)
    elif isinstance(target, Remote) and _is_due(source, target):
        target.stream((content for _, content in pieces), head.end)


def _copy_to_disk(source: Hdf5Commit, target: Local, pieces: Iterator[tuple[int, bytes]], size: int) -> None:
    path = target.path.resolve()
    with drafting(path) as draft, ExitStack() as stack:
        if lineage.existing(target):
            stack.enter_context(lineage.keeping_writers_out(target))
        if not _is_due(source, target):
            return
        try:
            disk.remove(draft)
            write_pieces(draft, pieces, size)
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
    ours = replace(source.manifest.at_rest(), next_id=0)
    theirs = replace(old.manifest.at_rest(), next_id=0)
    is_cut_short = target.sizes().get("", 0) < old.head.end
    return ours != theirs or not old.head.current or is_cut_short


def _pieces(
    source: Hdf5Commit, documents: dict[int, bytes], size: int, target: Place, progress: Progress
) -> Iterator[tuple[int, bytes]]:
    """Yield the `documents` and the committed rows, with zeros between them.

    There the source may have rows of a discarded take or of an open transaction, and earlier manifests.
    """
    rows = list(_committed_rows(source))
    head_before = target.get("", _HEAD_BYTES)
    for start in range(0, size, PIECE_BYTES):
        stop = min(start + PIECE_BYTES, size)
        stored = memoryview(source.source.read("", min(start, source.head.end), min(stop, source.head.end)))
        spans = [range(max(start, each.start), min(stop, each.stop)) for each in rows]
        kept = {span.start: stored[span.start - start : span.stop - start] for span in spans if span}
        yield start, overlaid(bytes(stop - start), start, {**kept, **documents})
        progress(stop, size)
    lineage.check_unreplaced(source)
    if target.get("", _HEAD_BYTES) != head_before:
        raise StorageError(f"{target} was changed by something else during the copy, and is left as it is. Try again.")


def _committed_rows(source: Hdf5Commit) -> Iterator[range]:
    """Yield where in the file they lie."""
    for part in source.manifest.groups_in_use():
        for name, array in part.arrays.items():
            rows = part.rows(array)
            for extent in source.extents(part, name, rows):
                count = min(rows.stop, extent.present) - extent.first
                yield range(extent.offset, extent.offset + count * array.row.nbytes)
