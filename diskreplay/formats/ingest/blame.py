"""Turn a failure into a message about the file or the episode that was being read."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from diskreplay.errors import DiskReplayError, InvalidInput, StorageError
from diskreplay.formats.arrays.memory import SMALLER_PIECES
from diskreplay.storage.disk import advice_for
from diskreplay.tree import MAX_DEPTH


@contextmanager
def blaming(where: object, *, is_file: bool) -> Iterator[None]:
    """Start error messages with `where`, unless it is None.

    Parsers raise almost anything on a damaged file, so if a file is being read, any other error is taken for damage.
    """
    try:
        yield
    except DiskReplayError as error:
        if where is None or str(error).startswith(str(where)):
            raise
        raise type(error)(f"{where}: {error}") from error
    except Exception as error:
        if isinstance(error, MemoryError):
            traceback.clear_frames(error.__traceback__)  # They hold what was loaded, and cleaning up needs memory.
        if where is not None and _is_out_of_memory(error):
            raise InvalidInput(f"{where}: memory ran out while it was being imported. {SMALLER_PIECES}") from error
        if where is not None and isinstance(error, RecursionError):
            raise InvalidInput(f"{where}: it is nested more than {MAX_DEPTH} deep. Flatten it.") from error
        if where is None or not is_file:
            raise
        if isinstance(error, OSError) and error.errno:
            advice = "Check its permissions, that nothing is still writing it, and the space for temporary files."
            raise StorageError(f"{where} cannot be read: {error.strerror}. {advice_for(error, advice)}") from error
        cause = str(error)[:300] or type(error).__name__
        if isinstance(error, KeyError) and " " not in cause:
            cause = f"it has no {cause}"
        raise InvalidInput(
            f"{where} cannot be read: {cause}. If it is damaged or truncated, download or save it again."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch and HDF5 have no error class for it, and say so only in words."""
    is_said = any(words in str(error)[:500].lower() for words in ("allocate memory", "memory allocation failed"))
    return isinstance(error, MemoryError) or (isinstance(error, OSError | RuntimeError) and is_said)
