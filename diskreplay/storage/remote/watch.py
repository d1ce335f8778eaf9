"""Making sure that what was fetched belongs to the commit that is being read.

Another store that is uploaded to the same URL has files of the same names. Its first chunk arrives only after the old
manifest has gone. So a reply can be trusted if the manifest is seen to be in place afterwards, or if an earlier reply
with the same version of the file could. A manifest's text does not settle that: two branches of a store may share it.
"""

import asyncio

from diskreplay.storage.descent import Marks, continues
from diskreplay.storage.kinds import backend_class, find_commit
from diskreplay.storage.messages import damaged
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.remote.cacheable import Chunk
from diskreplay.storage.remote.url_source import UrlSource


class Watch:
    """For one commit and one process. It is used on the network's thread alone."""

    def __init__(self, source: UrlSource, commit: StoredCommit, marks: Marks):
        self._source = source
        self._commit = commit
        self._marks = marks
        self._manifest_file = backend_class(source.name).manifest_file
        self._trusted: dict[str, object] = {}
        """For each file, the version of it that is known to belong to the commit or to a later state of it."""
        self._latest = commit
        self._running: asyncio.Task[bool] | None = None
        self._next: asyncio.Task[bool] | None = None

    async def confirm(self, chunk: Chunk, version: object) -> None:
        """Call when bytes of `chunk` have come, with the version of their file. Raise if they may be another's."""
        if self._is_trusted(chunk.file, version):
            return
        # A look that is under way began too early. All who wait meanwhile share the next.
        self._next = self._next or asyncio.create_task(self._look_after(self._running))
        if not await asyncio.shield(self._next):
            raise damaged(self._source.spell(chunk.file), "was replaced while it was read")
        if self._may_be_blank(chunk):
            raise damaged(self._source.spell(chunk.file), "has rows that a later upload has evicted")
        self._trusted[chunk.file] = version

    def _may_be_blank(self, chunk: Chunk) -> bool:
        """A copy to an empty place writes zeros for evicted rows, which this commit may still count."""
        later = next((group for group in self._latest.manifest.groups() if group.number == chunk.part.number), None)
        return self._latest.copied and later is not None and chunk.first_kept(later) > chunk.first_kept(chunk.part)

    def _is_trusted(self, file: str, version: object) -> bool:
        return version is not None and self._trusted.get(file) == version

    async def _look_after(self, running: "asyncio.Task[bool] | None") -> bool:
        """Whether the URL still has the commit, or a later state of it."""
        if running:
            await asyncio.wait([running])
        self._running = self._next
        self._next = None
        try:
            version = await self._source.version_of(self._manifest_file)
        except FileNotFoundError:
            return False
        if not self._is_trusted(self._manifest_file, version):
            if not await asyncio.to_thread(self._is_continued):
                return False
            self._trusted[self._manifest_file] = version
        return True

    def _is_continued(self) -> bool:
        latest = find_commit(self._source)
        latest = latest and latest.at(self._commit.manifest.tag)
        self._latest = latest or self._latest
        return latest is not None and is_later_state(latest, self._commit, self._marks)


def is_later_state(new: StoredCommit, old: StoredCommit, old_marks: Marks) -> bool:
    """Whether `new` is `old` or has come of it, as far as anyone can tell."""
    if new.manifest.uid != old.manifest.uid or new.manifest.ticket < old.manifest.ticket:
        return False
    if new.manifest.follows(old.manifest) is False:
        return False
    return False not in continues(new, old_marks).values()
