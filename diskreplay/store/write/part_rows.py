"""Writing one buffer after a part's committed rows: its fields, its index and its checksums. See docs/format.md.

A buffer may have gaps, since each env has a lane of its own. On the disk its runs lie one after another.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.block import ranges
from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.storage.backend import Backend
from diskreplay.storage.codecs.registry import RAW, is_lossy
from diskreplay.storage.codecs.settings import choose_codec
from diskreplay.storage.manifest import SPACES, TEXT, Field, Manifest, Part, space_of
from diskreplay.store.schema import REWARD
from diskreplay.store.staging.buffer import DISTANCE, Buffer
from diskreplay.store.write.lossy_rows import encode_staged
from diskreplay.tree import Key

InfoTexts = dict[bytes, int]
"""The JSON texts of infos, each with its start in a part's info array."""

_FURTHEST_INFO = 1 << 20
"""An info that lies more bytes back than this is written again, so that a ring can free what has come after it."""


def write_buffer(
    backend: Backend, manifest: Manifest, part: Part, buffer: Buffer, known_texts: InfoTexts
) -> tuple[Part, InfoTexts]:
    """Write a buffer that has steps. Return the part that includes them, and the infos that their runs point to.

    `known_texts` are the infos of the part's last commit. One that has not changed is pointed to, not written again.
    """
    writing = _Writing(backend, manifest, part, buffer)
    writing.end_dropped_arrays()
    writing.write_fields()
    writing.write_step_index()
    texts = writing.write_infos(known_texts)
    writing.write_runs()
    writing.write_commit_record(first_info=min(texts.values(), default=part.stop["info"]))
    return replace(writing.part, stop=writing.stop, blind=part.blind + buffer.blind), texts


class _Writing:
    """The rows of one buffer, on their way to the disk.

    Attributes:
        part: The part as it was, but for the arrays that it gains.
        stop: Its new number of rows in each space.
        records: The runs as they will be on the disk. Each array that is written adds to their checksums.
    """

    def __init__(self, backend: Backend, manifest: Manifest, part: Part, buffer: Buffer):
        self.backend = backend
        self.manifest = manifest
        self.buffer = buffer
        self.part = replace(part, arrays=dict(part.arrays))
        self.stop = dict(part.stop)
        self.records = buffer.records[: buffer.runs].copy()
        self.records[:, r.INFO_START :] = 0

        # Where each run is in the buffer.
        self.lengths = self.records[:, r.LENGTH]
        self.staged_steps = self.records[:, r.START] - buffer.seq
        self.staged_observations = self.staged_steps + self.records[:, r.SHIFT]

        # A run that follows another of its episode starts on that one's closing observation, which is not repeated.
        shares_first = np.diff(self.records[:, r.EPISODE], prepend=buffer.previous) == 0
        shares_first &= not buffer.arena.by_flags
        observation_counts = self.lengths + 1 - shares_first
        self.step_rows = ranges(self.staged_steps, self.lengths)
        self.observation_rows = ranges(self.staged_observations + shares_first, observation_counts)

        # Where each run will be: among this commit's steps, and in the part.
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.first_observations = part.stop["observations"] + np.cumsum(observation_counts) - self.lengths - 1
        self.records[:, r.START] = buffer.seq + self.starts
        self.records[:, r.SHIFT] = self.first_observations - self.records[:, r.START]

    def end_dropped_arrays(self) -> None:
        """The array of a field that was dropped stays in the part, with the rows that it has."""
        written = {*self.buffer.arena.names.values(), *r.INDEX}
        for name, array in self.part.arrays.items():
            if name not in written and array.stop is None:
                self.part.arrays[name] = replace(array, stop=self.part.stop[array.space])

    def write_fields(self) -> None:
        for key in (*self.buffer.arena.fields, *self.buffer.encoded):
            self._write_field(key)
        if REWARD in self.buffer.arena.fields:
            rewards = _gather(self.buffer.data[REWARD], self.step_rows)
            self.records[:, r.RETURN] = r.total_rewards(rewards, self.starts).view(np.int64)

    def _write_field(self, key: Key) -> None:
        name = self.buffer.arena.names[key]
        space = space_of(key)
        if space == "steps":
            stored, firsts, counts = self.step_rows, self.staged_steps, self.lengths
        else:
            stored, firsts, counts = self.observation_rows, self.staged_observations, self.lengths + 1

        encoded = self.buffer.encoded.get(key)
        if name not in self.part.arrays and encoded is not None:
            self._plan(name, space, encoded.row, encoded.codec)
        elif name not in self.part.arrays:
            rows = _gather(self.buffer.data[key], stored)
            is_extra = key[0] not in ("observation", "action", "reward")
            if is_extra and _are_zeros(rows):
                return
            self._plan(name, space, Field(rows.dtype, rows.shape[1:]), choose_codec(self.part, key, rows))

        codec = self.part.arrays[name].codec
        if not is_lossy(codec):
            self._write(name, space, _gather(self.buffer.data[key], stored))
            self.records[:, r.CHECK] += r.row_sums(self.buffer.data[key], firsts, counts)
            return
        if encoded is None:
            encoded = encode_staged(self.buffer, key, codec, self.part.open)
        assert encoded.codec == codec
        self._write(name, space, encoded[stored])
        digests = encoded[ranges(firsts, counts)].digests()
        self.records[:, r.CHECK] += r.row_sums(digests, np.cumsum(counts) - counts, counts)

    def write_step_index(self) -> None:
        """Write each step's run and flags, and the two arrays between the order of rows and the order of adding."""
        positions = np.arange(len(self.step_rows))
        added_as = self.step_rows + _gather(self.buffer.data[r.PLACE], self.step_rows)
        place = (added_as - positions).astype(np.int32)
        order = np.empty_like(place)
        order[added_as] = -place
        words = _gather(self.buffer.data[r.WORDS], self.step_rows)
        for name, rows in {r.WORDS: words, r.ORDER: order, r.PLACE: place}.items():
            if self._write(name, "steps", rows, unless_zeros=name != r.WORDS):
                self.records[:, r.CHECK] += r.row_sums(rows, self.starts, self.lengths)

    def write_infos(self, known_texts: InfoTexts) -> InfoTexts:
        """Point each run to its episode's info, and write the texts that are new. Return all that are pointed to."""
        runs, contents = self._run_texts()
        if not runs:
            return {}

        stop = self.part.stop["info"]
        earliest = max(self.part.start["info"], stop - _FURTHEST_INFO)
        texts: InfoTexts = {}
        new_text = bytearray()
        for content in contents:
            if content in texts:
                continue
            if known_texts.get(content, -1) >= earliest:
                texts[content] = known_texts[content]
            else:
                texts[content] = stop + len(new_text)
                new_text += content
        if new_text:
            self._write(r.INFO, "info", np.frombuffer(new_text, np.uint8))

        sizes = np.array([len(content) for content in contents])
        self.records[runs, r.INFO_START] = [texts[content] for content in contents]
        self.records[runs, r.INFO_SIZE] = sizes
        joined = np.frombuffer(b"".join(contents), np.uint8)
        self.records[runs, r.CHECK] += r.row_sums(joined, np.cumsum(sizes) - sizes, sizes)
        return texts

    def _run_texts(self) -> tuple[list[int], list[bytes]]:
        """The runs that have a text, and those texts."""
        infos = self.buffer.infos.by_episode()
        distances = self.buffer.records[: len(self.records), DISTANCE]
        episodes = self.records[:, r.EPISODE]
        text_arrays = [self.buffer.data[key] for key, row in self.buffer.arena.fields.items() if row.dtype == TEXT]
        runs = np.flatnonzero((distances > 0) | np.isin(episodes, list(infos)) | bool(text_arrays)).tolist()
        contents = []
        for run, episode, distance in zip(runs, episodes[runs].tolist(), distances[runs].tolist(), strict=True):
            strings: list[str] = []
            if text_arrays:
                steps = slice(self.staged_steps[run], self.staged_steps[run] + self.lengths[run])
                strings = self.buffer.strings.named_by([array[steps] for array in text_arrays])
            contents.append(run_text.compose(infos.get(episode, {}), distance, strings))
        return runs, contents

    def write_runs(self) -> None:
        self.records[:, r.CHECK] += r.record_sums(self.records)
        self._write(r.RUNS, "runs", self.records)

    def write_commit_record(self, first_info: int) -> None:
        """Note the first row that this commit uses in each space. Eviction keeps everything from there on."""
        used = {**self.part.stop, "observations": self.first_observations[0], "info": first_info}
        record = np.array([[*(used[space] for space in SPACES), self.manifest.ticket, 0]], np.int64)
        record[:, -1] = r.record_sums(record)
        self._write(r.COMMITS, "commits", record)

    def _write(self, name: str, space: str, rows: Any, unless_zeros: bool = False) -> bool:
        """Append to one array, and return whether that was needed: an array that a part lacks reads as zeros."""
        part = self.part
        if name not in part.arrays:
            if unless_zeros and _are_zeros(rows):
                return False
            self._plan(name, space, Field(rows.dtype, rows.shape[1:]), RAW)
        self.backend.write(part, name, part.stop[space], rows)
        self.stop[space] = part.stop[space] + len(rows)
        return True

    def _plan(self, name: str, space: str, row: Field, codec: str) -> None:
        self.part.arrays[name] = self.backend.plan(self.part, space, row, self.manifest.capacity, codec)


def _are_zeros(rows: np.ndarray) -> bool:
    return not rows.reshape(-1).view(np.uint8).any()


def _gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return these rows as the disk holds them, without a copy if they are consecutive."""
    if array.dtype == TEXT:
        array = array.view(np.uint64)
    if (np.diff(rows) == 1).all():
        return array[rows[0] : rows[-1] + 1]
    return array.take(rows, 0)
