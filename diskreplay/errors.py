"""The errors this package raises. Each derives from DiskReplayError and the fitting builtin."""

import inspect
import warnings

from diskreplay.text import escape_controls, without_credentials


class DiskReplayError(Exception):
    """Base of every error raised on purpose. Any URL in its message loses its user, password and query."""

    def __init__(self, *arguments: object):
        super().__init__(*(without_credentials(each) if isinstance(each, str) else each for each in arguments))

    def __str__(self) -> str:
        # Messages quote users' names and paths, and a traceback must not let those drive a terminal.
        return escape_controls(Exception.__str__(self))


class InvalidInput(DiskReplayError, ValueError):
    """A value, a setting or a file's content cannot be used. Nothing was changed."""


class InvalidType(InvalidInput, TypeError):
    """A value is of a kind that cannot be used, such as a float for an integer field."""


class NotEnoughData(DiskReplayError, ValueError):
    """The source holds too few items for the batch."""


class TimedOut(NotEnoughData, TimeoutError):
    """The data that was waited for did not come in time."""


class OutOfRange(DiskReplayError, IndexError):
    """An episode position is outside the view."""


class UnknownKey(DiskReplayError, KeyError, ValueError):
    """A field, an index column or a step id is not in the store."""


class FixedSetting(InvalidInput, AttributeError):
    """An attribute was assigned that cannot change once its object is made."""


class NotFound(DiskReplayError, FileNotFoundError):
    """A store or an input file does not exist."""


class AlreadyExists(DiskReplayError, FileExistsError):
    """The target of a job exists and is not overwritten."""


class ReadOnly(DiskReplayError, PermissionError):
    """A write was asked of a handle that only reads."""


class StorageError(DiskReplayError, OSError):
    """The file system refused an operation: a full disk, an I/O error, a store held by another writer."""


class CorruptStore(StorageError, ValueError):
    """A store's files do not hold what its manifest says."""


class MissingDependency(DiskReplayError, ImportError):
    """An optional library is not installed."""


def warn(message: str) -> None:
    """Point the warning at the first caller outside this package."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("diskreplay."):
        frame = frame.f_back
        level += 1
    warnings.warn(without_credentials(message), stacklevel=level)
