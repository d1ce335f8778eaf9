"""What every edit asks first."""

from diskreplay.errors import InvalidInput
from diskreplay.store.handle import Handle
from diskreplay.store.write.writer import Writer


def editing(handle: Handle) -> Writer:
    """Return the writer of a store that can be edited in place."""
    writer = handle.writing()
    if not handle.backend.is_editable:
        path = handle.backend.path
        raise InvalidInput(
            f"{path}: an HDF5 store cannot be edited in place. "
            f"Make a Zarr store of it first: diskreplay convert {path} {path.with_suffix('.zarr')}"
        )
    return writer


def refuse_transaction(writer: Writer, edit: str) -> None:
    if writer.in_transaction:
        raise InvalidInput(f"{edit}() cannot be undone, so it cannot be part of a transaction. Call it outside.")
