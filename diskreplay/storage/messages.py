"""The errors that every kind of store reports in the same words."""

from pathlib import Path

from diskreplay.errors import CorruptStore, InvalidInput, NotFound, StorageError

AT_A_URL = "is a URL, so it only reads. Write to a store on a disk, and upload that with: diskreplay copy"
_REMEDY = " Restore it from a copy, or keep the intact steps with: diskreplay verify STORE --repair"


def absent(path: Path) -> NotFound:
    return NotFound(f'{path}: no store is there. Check the path, or make one with diskreplay import or with mode "a".')


def replaced(path: Path) -> StorageError:
    return StorageError(f"{path} was replaced by another store while it was open. Open it again.")


def foreign(path: Path) -> InvalidInput:
    return InvalidInput(
        f"{path} is not a diskreplay store, and was left as it is. "
        f"To make one from it, run: diskreplay import {path} STORE (with --dry-run, that only shows what it holds)"
    )


def not_a_store(name: str) -> InvalidInput:
    """Like `foreign`, for a name that may be a URL."""
    return InvalidInput(f"{name} is not a diskreplay store. To make one from a local file, run: diskreplay import")


def damaged(file: Path | str, cause: str) -> CorruptStore:
    return CorruptStore(f"{file} {cause}.{_REMEDY}")


def in_episode(error: CorruptStore, episode: int) -> CorruptStore:
    """Add to what `damaged` found whose rows it was reading."""
    return damaged(without_remedy(error).removesuffix(".") + ",", f"in the episode with id {episode}")


def without_remedy(error: CorruptStore) -> str:
    """Just what `damaged` found."""
    return str(error).removesuffix(_REMEDY)
