"""Open the store that an import adds to, so that a failed import leaves it as it was."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from diskreplay.errors import DiskReplayError, InvalidInput
from diskreplay.formats.ingest.table import Target
from diskreplay.formats.new_store import check_target, new_stores
from diskreplay.storage import disk
from diskreplay.storage.kinds import backend_class, backend_for, is_store
from diskreplay.storage.manifest import CodecSetting
from diskreplay.store.store import Store, open
from diskreplay.store.view import handle_of


def open_target(
    store: Store | Path, stack: ExitStack, *, compress: bool | None, codecs: CodecSetting, dry_run: bool
) -> Store | None:
    """Return the store, inside a transaction that ends with `stack`. A dry run gets None if there is no store yet."""
    if isinstance(store, Store):
        if compress is not None and compress != bool(store.compress):
            raise InvalidInput(
                f"{store.path} is already open with compress={store.compress}. Give compress to `open` instead."
            )
        if codecs is not None and codecs != store.codecs:
            raise InvalidInput(
                f"{store.path} is already open with codecs={store.codecs!r}. Give codecs to `open` instead."
            )
        return _in_transaction(store, stack, dry_run)

    path = store
    if _holds_something_else(path):
        raise InvalidInput(f"{path} is not a store. The store comes last: diskreplay import SOURCE... STORE")
    if not os.path.lexists(path):
        check_target(path)
        if dry_run:
            return None
        return stack.enter_context(new_stores([(path, {"compress": compress, "codecs": codecs})]))[0]
    if dry_run:
        return stack.enter_context(open(path)) if is_store(path) else None
    if path.is_dir() and not any(path.iterdir()):
        stack.enter_context(_emptied_on_failure(path))
    elif (compress is not None or codecs is not None) and is_store(path):
        stack.enter_context(_settings_restored_on_failure(path))
    return _in_transaction(stack.enter_context(open(path, "a", compress=compress, codecs=codecs)), stack, dry_run)


def described(
    target: Store | Path, opened: Store | None, compress: bool | None, codecs: CodecSetting, *, cast: list[str]
) -> Target:
    """Say how the store will hold images. In a dry run it has not been given the options, or does not exist."""
    path = target.path if isinstance(target, Store) else target
    has_codecs = backend_class(path).has_codecs
    if opened is None:
        return Target(codecs, bool(compress), has_codecs, {}, cast)
    if codecs is None and compress is not False:
        codecs = opened.codecs
    return Target(codecs, opened.compress if compress is None else compress, has_codecs, opened.fields, cast)


def _in_transaction(store: Store, stack: ExitStack, dry_run: bool) -> Store:
    if not dry_run:
        handle = handle_of(store)
        stack.enter_context(handle.lock)
        # Imports take turns, so that two of the same file do not both find it new.
        with disk.blaming(store.path):
            stack.enter_context(handle.writing().backend.importing())
        stack.enter_context(store.transaction())
    store.refresh()
    return store


def _holds_something_else(path: Path) -> bool:
    """Whether the target is a file or a folder of other data, as when the last source is taken for the store."""
    if path.is_dir():
        try:
            backend_for(path).read()
        except InvalidInput:
            return not is_store(path)
        except OSError:
            return False
    return path.is_file() and not is_store(path)


@contextmanager
def _emptied_on_failure(folder: Path) -> Iterator[None]:
    """An empty folder may be a mount point, so the store is made in it and not renamed onto it."""
    try:
        yield
    except BaseException:
        backend = backend_for(folder)
        with backend.lock():
            parts = backend.read().parts.values() if is_store(folder) else ()
            has_other_writer = any(part.visible or backend.is_claimed(part.number) for part in parts)
            if not has_other_writer:
                for child in folder.iterdir():
                    disk.remove(child)
        raise


@contextmanager
def _settings_restored_on_failure(path: Path) -> Iterator[None]:
    before = backend_for(path).read()
    compress, codecs = before.compress, before.codecs
    try:
        yield
    except BaseException:
        with suppress(DiskReplayError):
            open(path, "a", compress=False).close()  # The only way to drop codecs.
            open(path, "a", compress=compress, codecs=codecs).close()
        raise
