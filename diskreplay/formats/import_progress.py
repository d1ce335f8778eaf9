"""How far each file has been imported, so that one which has grown adds only what is new.

The store's record of imports has a text for each file: its token, and then the words of a `FileProgress`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash

from diskreplay.block import Block, End, Info
from diskreplay.errors import InvalidInput
from diskreplay.formats.ingest.pipeline import SOURCE_FILE, Streamed
from diskreplay.formats.ingest.table import Job, token_of
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.kinds import backend_class
from diskreplay.store.store import Store
from diskreplay.tree import Key

_NAMESAKES = 3
"""A file may have moved, so it is also compared with the latest few files that had its name."""


@dataclass
class FileProgress:
    name: str
    """A digest of the file's name."""
    place: str
    """A digest of its absolute path."""
    digest: str
    """A digest of the steps that were read from it."""
    counts: dict[int, tuple[int, int]]
    """For each of its streams, the steps in all and those in the last episode."""
    labels: str = ""
    """A digest of its text and its episodes' info."""

    def __str__(self) -> str:
        counts = (f"{stream}:{steps}:{tail}" for stream, (steps, tail) in self.counts.items())
        return " ".join([self.name, self.place, self.digest, *counts, self.labels]).strip()

    @classmethod
    def parse(cls, text: str) -> "FileProgress":
        name, place, digest, *words = text.split()
        labels = words.pop() if ":" not in words[-1] else ""
        numbers = (map(int, word.split(":")) for word in words)
        return cls(name, place, digest, {stream: (steps, tail) for stream, steps, tail in numbers}, labels)


def _name_and_place(path: Path) -> tuple[str, str]:
    whole = path.resolve()
    return token_of(bytes(Path(whole.name)), 0)[:4], token_of(bytes(whole), 0)


class ImportRecord:
    """The texts in a store's record of imports."""

    def __init__(self, texts: Iterable[str]):
        self._rests = {token: rest for token, _, rest in (text.partition(" ") for text in texts)}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for token, rest in self._rests.items():
            self._by_name[rest.partition(" ")[0]].append(token)

    def __contains__(self, token: object) -> bool:
        return token in self._rests

    def earlier(self, path: Path) -> list[FileProgress]:
        """Return the progress of the file at this path, or else that of a few which had its name."""
        name, place = _name_and_place(path)
        rests = [self._rests[token] for token in reversed(self._by_name.get(name, ()))]
        own = [rest for rest in rests if rest.split(" ", 2)[1] == place]
        return [FileProgress.parse(rest) for rest in own[:1] or rests[:_NAMESAKES]]

    def extended(self, tokens: dict[str, str], others: Iterable[str]) -> list[str]:
        """Return the texts after an import. A path keeps only its latest progress."""
        places = {rest.split(" ", 2)[1] for rest in tokens.values() if rest}
        rests = {token: "" if rest and rest.split(" ", 2)[1] in places else rest for token, rest in self._rests.items()}
        rests = ImportRecord(others)._rests | rests | tokens
        return [f"{token} {rest}".strip() for token, rest in rests.items()]


class Tally:
    """Counts and digests a file's steps, alike however they are divided into blocks and episodes."""

    def __init__(self) -> None:
        self.counts: dict[int, tuple[int, int]] = {}
        self._open: set[int] = set()
        self._digests: dict[tuple[int, Key], xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self._labels: dict[tuple[int, Key], xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        """Text and info are kept apart, since what comes later in a file can change them."""

    def add(self, stream: int, block: Block) -> None:
        steps, tail = self.counts.get(stream, (0, 0))
        goes_on = stream in self._open and len(block.lengths) == 1
        self.counts[stream] = steps + len(block), int(block.lengths[-1]) + (tail if goes_on else 0)
        (self._open.add if block.ends[-1] == End.OPEN else self._open.discard)(stream)
        self._digests[stream, ("terminated",)].update(block.flags()[0].data)
        self._add_infos(stream, block)
        for key, array in block.data.items():
            rows = array.digests() if isinstance(array, Encoded) else array
            if rows.dtype.kind not in "biufc":
                texts = rows[block.observation_rows] if key[0] == "observation" else rows
                self._labels[stream, key].update("".join(map(ascii, texts.ravel().tolist())).encode())
                continue
            if rows.dtype in (np.int64, np.bool_) and rows.ndim <= 2:
                rows = rows.astype(np.float64)  # A column of a text file may get its first fraction later.
            for part in _without_closing_rows(rows, block) if key[0] == "observation" else [rows]:
                self._digests[stream, key].update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)

    def progress(self, path: Path) -> FileProgress:
        return FileProgress(*_name_and_place(path), _token_for(self._digests), self.counts, _token_for(self._labels))

    def _add_infos(self, stream: int, block: Block) -> None:
        infos = list(compress(block.infos or (), block.ends != End.OPEN))
        distinct = {id(info): info for info in infos}  # All the episodes of a file may share one.
        texts = {
            which: ascii(sorted(item for item in info.items() if item[0] != SOURCE_FILE))
            for which, info in distinct.items()
        }
        self._labels[stream, ("info",)].update("".join(texts[id(info)] for info in infos).encode())


def _token_for(digests: dict[tuple[int, Key], xxhash.xxh3_64]) -> str:
    listed = sorted((stream, str(key), digest.intdigest()) for (stream, key), digest in digests.items())
    return token_of(repr(listed).encode(), 0)


def _without_closing_rows(rows: np.ndarray, block: Block) -> list[np.ndarray]:
    """Long episodes are digested where they lie, and short ones are copied together first."""
    if rows.nbytes < len(block.lengths) << 12:
        return [rows.take(block.observation_rows, axis=0)]
    starts = block.starts + np.arange(len(block.lengths))
    return [rows[start : start + length] for start, length in zip(starts.tolist(), block.lengths.tolist(), strict=True)]


@dataclass
class Resumption:
    """Where to go on in a file that has grown."""

    skipped: dict[int, int]
    """For each stream, how many steps the store has."""
    unfinished: dict[int, tuple[int, Block]] = field(default_factory=dict)
    """For each stream whose last episode now goes on: its length so far, and its last steps."""
    infos: dict[int, Info] = field(default_factory=dict)
    """The info of the episodes that are being replaced."""

    def new_part(self, stream: int, block: Block) -> Block | None:
        """Return what the store lacks of the stream's next block."""
        start = self.skipped.get(stream, 0)
        self.skipped[stream] = max(0, start - len(block))
        if start >= len(block):
            return None
        block = block.slice(start, len(block)) if start else block
        if stream in self.infos:
            first, *rest = block.infos or [{}] * len(block.lengths)
            block.infos = [self.infos.pop(stream) | first, *rest]
        return block


def resumption(path: Path, progress: FileProgress, blocks: Iterator[Streamed]) -> Resumption | None:
    """Compare a file's first steps with those imported before. Return None if it is another file of the same name.

    Raises:
        InvalidInput: It is at the same path, and those steps have changed.
    """
    found = Resumption({stream: steps for stream, (steps, _) in progress.counts.items()})
    left = dict(found.skipped)
    tally = Tally()
    has_grown = False
    for block, stream, _ in blocks:
        has_grown |= len(block) > left.get(stream, 0)
        if has_grown and not left:
            break
        if stream not in left:
            continue
        known = block.slice(0, min(left[stream], len(block)))
        tally.add(stream, known)
        left[stream] -= len(known)
        if not left[stream]:
            del left[stream]
            if known.ends[-1] == End.OPEN:
                tail = progress.counts[stream][1]
                found.unfinished[stream] = tail, _last_steps(known, min(tail, int(known.lengths[-1])))
    now = tally.progress(path)
    is_relabelled = not has_grown and progress.labels not in ("", now.labels)
    if not left and now.digest == progress.digest and not is_relabelled:
        return found
    if now.place != progress.place:
        return None
    raise InvalidInput(
        f"{path} no longer starts with the {sum(found.skipped.values()):,} steps that this store imported from it: its "
        "rows or labels have changed, or it is read with other options. If it is a new recording, pass --again to "
        "add all of it. If it corrects the old one, import it into a new store."
    )


def _last_steps(block: Block, count: int) -> Block:
    """Copy the numbers and vectors by which an episode is known in the store. Other fields keep only their key."""
    last = block.slice(len(block) - count, len(block))
    last.data = {
        key: np.array(rows[:count]) if len(rows.shape) <= 2 and rows.dtype.kind in "biuf" else np.zeros(0)
        for key, rows in last.data.items()
    }
    return last


def take_out_unfinished(store: Store, path: Path, found: Resumption, job: Job, *, expert: bool) -> None:
    """Delete the episodes that the file now has more of, so that they are added again whole.

    One that has been deleted, evicted or edited since is left alone, and only its later steps are added.
    """
    index = store.episodes.columns(["id", "length", "expert"]) if found.unfinished else {}
    replaced: list[int] = []
    for stream, (length, last) in found.unfinished.items():
        fits = (index["length"] == length) & (index["expert"] == (expert or last.expert))
        positions = np.setdiff1d(np.flatnonzero(fits), replaced)[::-1].tolist()
        position = next((each for each in positions if _is_same(store, each, path, last)), None)
        if position is None or not backend_class(store.path).is_editable:
            why = (
                "the store no longer has its start unchanged" if position is None else "an HDF5 store cannot be edited"
            )
            job.assume(f"the rest of the episode that was unfinished is an episode of its own, since {why}")
            continue
        job.assume("the episode that was unfinished is replaced by the whole of it")
        replaced.append(position)
        found.skipped[stream] -= length
        found.infos[stream] = store.episode_info(position)
    if replaced and not job.dry_run:
        store.delete(store.select_ids(index["id"][replaced]))


def _is_same(store: Store, position: int, path: Path, last: Block) -> bool:
    """Whether the store's episode is from a file of this name, and ends with these steps, perhaps in other dtypes."""
    if Path(str(store.episode_info(position).get(SOURCE_FILE, path.name))).name != path.name:
        return False
    keys = [key for key, rows in last.data.items() if key in store.fields and len(rows)]
    others = [key for key in store.fields if key not in last.data]
    for block in store.select([position]).blocks(fields=keys + others):
        if any(np.count_nonzero(block.data[key]) for key in others):  # they were derived, renamed or updated
            return False
    stored = block.slice(max(0, len(block) - len(last)), len(block))
    pairs = [(stored.data[key][: len(stored)], last.data[key][-len(stored) :]) for key in keys]
    return all(a.size == b.size and np.allclose(a.ravel(), b.ravel().astype(a.dtype), equal_nan=True) for a, b in pairs)
