"""The chunks of one commit at a URL: what to request, and where to keep it.

A range is looked for in memory, which has the requests under way and the latest to arrive, then in the disk cache.
Only what neither has is requested, with two exceptions:

- A request for a few bytes costs as much time as one for thousands. So narrow rows and indexes come in large pieces,
  as far as a credit allows that grows with the bytes that were needed.
- If the cache has room for a whole array and holds most of a chunk, the rest of the chunk is fetched. An array whose
  chunks are all whole is read like a local one.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from diskreplay.errors import DiskReplayError
from diskreplay.storage import threads
from diskreplay.storage.descent import Marks
from diskreplay.storage.read.page_cache import count_as_missed
from diskreplay.storage.read.source import ByteSource
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.records import INDEX
from diskreplay.storage.remote.cacheable import Chunk
from diskreplay.storage.remote.disk_cache import CachedChunk, DiskCache
from diskreplay.storage.remote.intervals import Intervals, Range
from diskreplay.storage.remote.network import network
from diskreplay.storage.remote.url_source import UrlSource
from diskreplay.storage.remote.watch import Watch
from diskreplay.storage.zarr import shard

LARGE_PIECE = 64 << 10
FIRST_CREDIT = 256 << 10
"""Enough for the index and the narrow fields of a small store."""
INDEX_LOAN = 1 << 20
"""Indexes may overdraw the credit by this much. They spare the most requests for their bytes, and a round trip too."""
_SMALL_PIECE = 4 << 10
"""Fetching this much a second time is cheaper than a request on either side of it."""
_CREDIT_SHARE = 1 / 3
_CREDIT_BESIDE_IMAGES = 256
"""What each request adds in a store with images. In one without, it adds a whole `LARGE_PIECE`."""
_NARROW_GAP = 512
"""Narrow rows that are closer than this, about the headers of a request, come together."""
_LONGEST_REQUEST = 4 << 20
_MEMORY_BYTES = 16 << 20
_MOST_MEMORY_BYTES = 256 << 20
"""Pieces that nobody has read yet are kept in memory up to this."""
_PIECE_OVERHEAD = 2048
_MISSING_SHARE = 1 / 4
"""A chunk is completed once no more than this much of it is missing."""


@dataclass
class _RequestedRange:
    """A range that was requested."""

    start: int
    stop: int
    content: Future[bytes]
    was_read: bool = False


@dataclass
class _Held:
    """What this process has of one chunk."""

    chunk: Chunk
    on_disk: CachedChunk | None
    size: int | None
    pieces: Intervals[_RequestedRange] = field(default_factory=lambda: Intervals([]))
    is_completing: bool = False


class CachedSource(ByteSource):
    """Its files are the paths of the chunks' extents. Threads may share it, and a forked child starts afresh."""

    def __init__(
        self,
        origin: UrlSource,
        commit: StoredCommit,
        marks: Marks,
        chunks: Iterable[Chunk],
        cache: Callable[[], DiskCache | None],
        key_of: Callable[[Chunk], str],
    ):
        """`cache` gives the calling process's disk cache, and `key_of` a chunk's name there."""
        super().__init__(origin.name)
        self._origin = origin
        self._commit = commit
        self._marks = marks
        self._chunks = {chunk.extent.path: chunk for chunk in chunks}
        self._cache_of_process = cache
        self._key_of = key_of

        chunks = self._chunks.values()
        self._narrow_bytes = sum(chunk.narrow_bytes for chunk in chunks)
        self._raw_bytes = sum(chunk.size or 0 for chunk in chunks)
        has_images = any(chunk.narrow_bytes != chunk.size for chunk in chunks)
        self._credit_for_request = _CREDIT_BESIDE_IMAGES if has_images else LARGE_PIECE
        self._encoded_rows: dict[str, int] = {}
        for chunk in chunks:
            if chunk.size is None:
                self._encoded_rows[chunk.array] = self._encoded_rows.get(chunk.array, 0) + chunk.rows
        self._encoded_bytes: dict[str, int] = {}
        """An estimate for each compressed array, once the size of one of its chunks is known."""
        self._start_in_this_process()

    def spell(self, file: str) -> str:
        return self._origin.spell(self._chunks[file].file)

    def run(self, job: Callable[..., object], calls: Sequence[tuple[Any, ...]], work: int) -> None:
        threads.share(job, calls, work)  # the requests are under way already

    def prefetch(self, files: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> None:
        """Start the requests for whatever is missing of these ranges."""
        count_as_missed()
        for file, wanted in groupby(sorted(zip(files, starts, sizes, strict=True)), itemgetter(0)):
            held = self._held(file)
            ranges = list(_merged(((start, start + size) for _, start, size in wanted), held.chunk.narrow_bytes))
            with self._lock:
                is_in_memory = not any(held.pieces.gaps(start, stop) for start, stop in ranges)
            if held.on_disk and not is_in_memory:
                held.on_disk.look()
            with self._lock:
                self._consider_completing(held)  # first, so that it does not depend on how soon these replies come
                for start, stop in ranges:
                    self._request(held, start, stop)
        with self._lock:
            self._free_memory()

    def fetch(self, file: str, start: int, stop: int | None) -> bytes:
        assert stop is not None
        held = self._held(file)
        with self._lock:
            pieces = [piece for *_, piece in held.pieces.overlapping(start, stop)]
        contents: list[bytes | memoryview] = []
        for piece in pieces:
            if start < piece.start:
                contents.append(self._from_disk_or_origin(held, start, piece.start))
                start = piece.start
            contents.append(memoryview(self._content_of(piece))[start - piece.start : stop - piece.start])
            start = piece.stop
        if start < stop:
            contents.append(self._from_disk_or_origin(held, start, stop))
        return b"".join(contents)

    def _start_in_this_process(self) -> None:
        self._origin.connect()
        self._cache = self._cache_of_process()
        self._lock = threading.RLock()
        self._watch = Watch(self._origin, self._commit, self._marks)
        self._holdings: dict[str, _Held] = {}
        self._in_memory: deque[tuple[_Held, _RequestedRange]] = deque()
        self._memory_bytes = 0
        self._credit = float(FIRST_CREDIT)
        self._pid = os.getpid()

    def _held(self, file: str) -> _Held:
        if self._pid != os.getpid():
            self._start_in_this_process()
        held = self._holdings.get(file)
        if held is None:
            chunk = self._chunks[file]
            on_disk = CachedChunk(self._cache, self._key_of(chunk)) if self._cache else None
            held = self._holdings.setdefault(file, _Held(chunk, on_disk, chunk.size))
        return held

    def _content_of(self, piece: _RequestedRange) -> bytes:
        content = piece.content.result()
        piece.was_read = True
        return content

    def _from_disk_or_origin(self, held: _Held, start: int, stop: int) -> bytes:
        """Read a range that is not in memory. It was announced and is on disk, unless it has been evicted since."""
        if held.on_disk:
            content = held.on_disk.read(start, stop)
            if content is None:
                held.on_disk.look()
                content = held.on_disk.read(start, stop)
            if content is not None:
                return content
        return network().start(self._download(held, start, stop)).result()

    def _missing(self, held: _Held, start: int, stop: int) -> list[Range]:
        gaps = held.pieces.gaps(start, stop)
        return [own for gap in gaps for own in held.on_disk.gaps(*gap)] if held.on_disk else gaps

    def _request(self, held: _Held, start: int, stop: int) -> None:
        gaps = self._missing(held, start, stop)
        if not gaps:
            return
        needed = _total(gaps)
        self._credit += needed * _CREDIT_SHARE + self._credit_for_request
        narrow_bytes = held.chunk.narrow_bytes
        if stop <= narrow_bytes and self._cache and self._narrow_bytes <= self._cache.size / 2:
            low = start // LARGE_PIECE * LARGE_PIECE
            high = min(-(-stop // LARGE_PIECE) * LARGE_PIECE, narrow_bytes)
            is_index = held.chunk.size is None or held.chunk.array in INDEX
            if high - low - (stop - start) <= self._credit + (INDEX_LOAN if is_index else 0):
                # One request for the piece is quicker than one for each gap between the rows that came before.
                _drop_small_pieces(held, low, high)
                gaps = held.pieces.gaps(low, high)
                self._credit -= _total(gaps) - needed
        for low, high in gaps:
            for first in range(low, high, _LONGEST_REQUEST):
                self._start_piece(held, first, min(first + _LONGEST_REQUEST, high))

    def _start_piece(self, held: _Held, start: int, stop: int) -> None:
        piece = _RequestedRange(start, stop, network().start(self._download(held, start, stop)))
        held.pieces.add(start, stop, piece)
        self._in_memory.append((held, piece))
        self._memory_bytes += stop - start + _PIECE_OVERHEAD

        def forget_failure(content: Future[bytes]) -> None:
            if content.cancelled() or content.exception():
                piece.was_read = True
                with self._lock:
                    held.pieces.discard(start, piece)

        piece.content.add_done_callback(forget_failure)

    async def _download(self, held: _Held, start: int, stop: int) -> bytes:
        chunk = held.chunk
        reply = await self._origin.read_exactly(chunk.file, chunk.base + start, chunk.base + stop)
        await self._watch.confirm(chunk, reply.version)
        if held.on_disk:
            held.on_disk.add(start, reply.content)
        return reply.content

    def _free_memory(self) -> None:
        while self._memory_bytes > _MEMORY_BYTES:
            held, piece = self._in_memory[0]
            if not piece.content.done() or (not piece.was_read and self._memory_bytes <= _MOST_MEMORY_BYTES):
                return
            self._in_memory.popleft()
            held.pieces.discard(piece.start, piece)
            self._memory_bytes -= piece.stop - piece.start + _PIECE_OVERHEAD

    def _consider_completing(self, held: _Held) -> None:
        if held.on_disk and not held.is_completing and self._is_worth_completing(held):
            held.is_completing = True
            network().start(self._complete(held, held.on_disk))

    def _is_worth_completing(self, held: _Held) -> bool:
        assert self._cache and held.on_disk
        chunk = held.chunk
        records = held.on_disk.records
        if held.on_disk.is_whole or not records.total:
            return False
        if chunk.narrow_bytes == chunk.size:
            has_room = self._narrow_bytes <= self._cache.size / 2
        else:
            has_room = self._raw_bytes + sum(self._encoded_bytes.values()) <= self._cache.size * 0.8
        if held.size is None and records.reach <= chunk.narrow_bytes:
            return False  # only its index has been read
        size = held.size or records.reach
        return has_room and size - records.total <= max(size * (_MISSING_SHARE + chunk.unused_share), LARGE_PIECE)

    async def _complete(self, held: _Held, on_disk: CachedChunk) -> None:
        chunk = held.chunk
        with suppress(DiskReplayError):  # whoever needs these bytes will meet the error too
            if held.size is None:
                entry = await self._download(held, chunk.narrow_bytes - shard.ENTRY.size, chunk.narrow_bytes)
                held.size = shard.packet_range(entry, self.spell(chunk.extent.path), chunk.width).stop
                self._encoded_bytes[chunk.array] = held.size * self._encoded_rows[chunk.array] // chunk.rows
            if self._is_worth_completing(held):
                with self._lock:
                    under_way = [piece.content for *_, piece in held.pieces.overlapping(0, held.size)]
                await asyncio.gather(*map(asyncio.wrap_future, under_way), return_exceptions=True)
                gaps = on_disk.gaps(0, held.size)
                gaps = list(_merged(gaps, chunk.narrow_bytes, _SMALL_PIECE)) if gaps else []
                for first in range(0, len(gaps), 16):  # a few at a time, so that batches do not queue behind them
                    await asyncio.gather(*(self._download(held, *gap) for gap in gaps[first : first + 16]))
                await asyncio.to_thread(on_disk.make_whole, held.size)
                if not on_disk.is_whole:
                    await asyncio.sleep(1)  # another process is at it, or the cache cannot be written
            held.is_completing = False


def _drop_small_pieces(held: _Held, start: int, stop: int) -> None:
    """Forget those within a range that is about to be requested whole."""
    for low, high, piece in list(held.pieces.overlapping(start, stop)):
        if start <= low and high <= stop and high - low < _SMALL_PIECE:
            held.pieces.discard(low, piece)
            piece.was_read = True  # nobody will, so its memory may be freed


def _merged(ranges: Iterable[Range], narrow_bytes: int, narrow_gap: int = _NARROW_GAP) -> Iterator[Range]:
    """Join sorted ranges that touch, or that lie close together among narrow rows."""
    ranges = iter(ranges)
    low, high = next(ranges)
    for start, stop in ranges:
        if start > high + (narrow_gap if stop <= narrow_bytes else 0):
            yield low, high
            low = start
        high = max(high, stop)
    yield low, high


def _total(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)
