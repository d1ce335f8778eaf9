"""A repository on the Hugging Face Hub as the target of a copy, which becomes one commit there."""

import posixpath
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput, NotFound
from diskreplay.integrations.remote.places import Remote
from diskreplay.optional import require
from diskreplay.storage import disk
from diskreplay.storage.remote.hub import HubPath
from diskreplay.storage.url import Address
from diskreplay.storage.zarr.metadata import JOURNAL

MOST_FILES_IN_FOLDER = 10_000
_BYTES_AT_ONCE = 256 << 20
"""Files wait in memory until there are so many bytes of them, since the Hub limits the number of calls."""


class HubRepository(Remote):
    """Inside `changing`, the contents of files are uploaded as they come, and the commit that names them at the end."""

    _journal: bytes | None

    def __init__(self, address: Address):
        super().__init__(address)
        self._hub = require("huggingface_hub", "hub")
        self._where = HubPath.parse(address.url)
        self._api = self._hub.HfApi(**self.service_options)
        self._repository = {
            "repo_id": self._where.repository,
            "repo_type": self._where.kind,
            "revision": self._where.revision,
        }
        self._lock = threading.Lock()
        self._start_afresh()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The Hub refuses the commit if another has come since the copy began."""
        self._start_afresh()
        with self._blaming(""):
            try:
                parent = self._api.repo_info(**self._repository).sha
            except require("huggingface_hub.utils", "hub").RepositoryNotFoundError:
                raise NotFound(
                    f"{self}: the repository does not exist, or the token may not see it. Create it on the Hub first."
                ) from None
        with self._scratch:
            yield
            if self._operations:
                with self._blaming(""):
                    self._upload_waiting()
                    self._api.create_commit(
                        operations=list(self._operations.values()),
                        commit_message=f"Copy {self._where.path or 'the store'} with diskreplay",
                        parent_commit=parent,
                        **self._repository,
                    )

    @contextmanager
    def claimed(self, folder: str, seconds: float) -> Iterator[None]:
        yield

    def get(self, file: str, stop: int | None = None) -> bytes | None:
        return self._journal if file == JOURNAL else super().get(file, stop)

    def sizes(self) -> dict[str, int]:
        """At the root of a repository, the files that belong to the repository itself are left out."""
        path = self._where.path
        with self._blaming(""):
            entries = self._api.get_paths_info(paths=[path], **self._repository) if path else []
            if not path or (entries and not hasattr(entries[0], "size")):  # a folder
                entries = list(self._api.list_repo_tree(path_in_repo=path, recursive=True, **self._repository))
        return {
            entry.path.removeprefix(path).lstrip("/"): entry.size
            for entry in entries
            if hasattr(entry, "size") and entry.path not in (".gitattributes", ".gitignore", "README.md")
        }

    def check_room(self, files: Iterable[str]) -> None:
        for folder, count in Counter(map(posixpath.dirname, files)).most_common(1):
            if count > MOST_FILES_IN_FOLDER:
                raise InvalidInput(
                    f"{self.spell(folder)} would have {count:,} files, and a folder on the Hub holds "
                    f"{MOST_FILES_IN_FOLDER:,}. Divide the store with `diskreplay resample`, or copy it to a bucket."
                )

    def put(self, file: str, content: bytes, size: int = 0) -> None:
        if file == JOURNAL:  # a commit is never unfinished
            self._journal = content
        else:
            content = content.ljust(size, b"\0")
            self._add(file, content, len(content))

    def stream(self, pieces: Iterable[bytes], size: int) -> None:
        """The Hub wants a file's hash before its bytes, so it goes by way of a temporary file."""
        draft = Path(self._scratch.enter_context(tempfile.TemporaryDirectory())) / "store"
        with disk.blaming(draft), draft.open("wb") as file:
            file.writelines(pieces)
        self._add("", draft, size)

    def remove(self, file: str) -> None:
        if file != JOURNAL:
            self._operations[file] = self._hub.CommitOperationDelete(self._key(file), is_folder=False)

    def _start_afresh(self) -> None:
        self._operations: dict[str, Any] = {}
        self._waiting: list[Any] = []
        self._journal = None
        self._scratch = ExitStack()

    def _add(self, file: str, content: bytes | Path, size: int) -> None:
        operation = self._hub.CommitOperationAdd(self._key(file), content)
        self.count(size)
        with self._lock, self._blaming(file):
            self._operations[file] = operation
            self._waiting.append(operation)
            if sum(each.upload_info.size for each in self._waiting) >= _BYTES_AT_ONCE:
                self._upload_waiting()

    def _upload_waiting(self) -> None:
        """The repository's .gitignore is overridden, since the files that it names would be skipped without a word."""
        self._api.preupload_lfs_files(additions=self._waiting, gitignore_content="# nothing", **self._repository)
        self._waiting = []

    def _key(self, file: str) -> str:
        return "/".join(filter(None, [self._where.path, file]))
