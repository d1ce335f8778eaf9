"""What every edit asks first."""

from collections.abc import Collection

from diskreplay.errors import InvalidInput
from diskreplay.storage.backend import Backend
from diskreplay.storage.manifest import Manifest
from diskreplay.store.handle import Handle
from diskreplay.store.write.writer import Writer


def editing(handle: Handle) -> Writer:
    """Return the writer of a store that can be edited in place."""
    writer = handle.writing()
    if not handle.backend.is_editable:
        path = handle.backend.path
        raise InvalidInput(
            f"{path}: an HDF5 store cannot be edited in place, and has no tags or undo. "
            f"Make a Zarr store of it first: diskreplay convert {path} {path.with_suffix('.zarr')}"
        )
    return writer


def require_no_take(writer: Writer, edit: str) -> None:
    """Ahead of an edit that changes which fields there are. A take holds a step back, under the names of before."""
    if writer.takes:
        raise InvalidInput(f"{edit}() would change the fields under a take that is open. Call it after the take.")


def other_recorders(backend: Backend, manifest: Manifest, own: Collection[int]) -> bool:
    """Whether a living writer holds a part that is not among the handle's `own`."""
    others = [part for part in manifest.parts.values() if part.writing and part.number not in own]
    return any(not backend.is_abandoned(part) for part in others)


def flush_before(writer: Writer, edit: str) -> None:
    """Commit what is staged, ahead of an edit that makes a commit of its own."""
    if writer.in_transaction:
        raise InvalidInput(f"{edit}() makes its own commit, so it cannot be part of a transaction. Call it after.")
    writer.flush()
