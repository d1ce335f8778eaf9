"""Writing one commit after a part's rows: its fields, its index and its checksums. See docs/format.md.

Staged steps and those that `compact` rewrites both go to the disk through `PartCommit`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.storage import records as r
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.manifest import SPACES, TEXT, array_name, space_of
from diskreplay.store.schema import REWARD
from diskreplay.store.write.layer_rows import GroupWriter
from diskreplay.tree import Key

InfoTexts = dict[bytes, int]
"""The JSON texts of infos, each with its start in a part's info array."""

_FURTHEST_INFO = 1 << 20
"""An info that lies more bytes back than this is written again, so that a ring can free what has come after it."""


class PartCommit:
    """Write the fields and the texts, of all runs at once or of a slice at a time, and then `finish`.

    Attributes:
        records: The runs as they will be on the disk. Each array that is written adds to their checksums.
        starts: Where each run starts among the commit's steps.
        texts: The texts that its runs point to.
    """

    def __init__(self, output: GroupWriter, runs: np.ndarray, shares_first: np.ndarray, known_texts: InfoTexts):
        """Lay the runs out one after another.

        Args:
            output: The part.
            runs: Records, of which the length, the episode, the step and the end count.
            shares_first: Which runs start on the closing observation of the run before, which is not repeated.
            known_texts: Those of the part's last commit. One that has not changed is pointed to, not written again.
        """
        self._output = output
        self._before = dict(output.group.stop)
        self._shares_first = shares_first
        earliest = max(output.group.start["info"], self._before["info"] - _FURTHEST_INFO)
        self._known_texts = {text: start for text, start in known_texts.items() if start >= earliest}
        self.texts: InfoTexts = {}

        self.records = np.zeros((len(runs), r.CHECK + 1), np.int64)
        self.records[:, : r.INFO_START] = runs[:, : r.INFO_START]
        self.lengths = self.records[:, r.LENGTH]
        self.starts = np.cumsum(self.lengths) - self.lengths
        closing_rows = self._before["observations"] + np.cumsum(self.lengths + 1 - shares_first) - 1
        self.first_observations = closing_rows - self.lengths
        self.records[:, r.START] = self._before["steps"] + self.starts
        self.records[:, r.SHIFT] = self.first_observations - self.records[:, r.START]

    def write_field(self, key: Key, name: str, rows: Any, runs: slice = slice(None)) -> None:
        """`rows` are those of the `runs` as the disk holds them. An observation that the first one shares is there."""
        if rows.dtype == TEXT:
            rows = rows.view(np.uint64)
        space = space_of(key)
        is_observation = space == "observations"
        firsts = self.first_observations[runs] if is_observation else self.records[runs, r.START]
        repeated = int(is_observation and self._shares_first[runs][0])
        self._output.write(name, space, int(firsts[0]) + repeated, rows[repeated:])
        summed = rows.digests() if isinstance(rows, Encoded) else rows
        self.records[runs, r.CHECK] += r.row_sums(summed, firsts - firsts[0], self.lengths[runs] + is_observation)
        if name == array_name(REWARD):  # whatever its field is called now, since it may get the name back
            self.records[runs, r.RETURN] = r.total_rewards(rows, firsts - firsts[0]).view(np.int64)

    def write_texts(self, runs: list[int], contents: list[bytes]) -> None:
        """Point these runs to their texts, and write those that are new."""
        new_text = bytearray()
        for content in contents:
            if content not in self.texts and content in self._known_texts:
                self.texts[content] = self._known_texts[content]
            elif content not in self.texts:
                self.texts[content] = self._output.group.stop["info"] + len(new_text)
                new_text += content
        if new_text:
            self._output.append(r.INFO, "info", np.frombuffer(new_text, np.uint8))
        if runs:
            sizes = np.array([len(content) for content in contents])
            self.records[runs, r.INFO_START] = [self.texts[content] for content in contents]
            self.records[runs, r.INFO_SIZE] = sizes
            joined = np.frombuffer(b"".join(contents), np.uint8)
            self.records[runs, r.CHECK] += r.row_sums(joined, np.cumsum(sizes) - sizes, sizes)

    def finish(self, flags: np.ndarray, added_as: np.ndarray, ticket: int) -> None:
        """Write the index, given each step's flags and its number among the commit's steps in the order of adding."""
        output = self._output
        before = self._before
        entries = (before["runs"] + np.arange(len(self.records))).repeat(self.lengths) << 2 | flags
        place = (added_as - np.arange(len(added_as))).astype(np.int32)
        order = np.empty_like(place)
        order[added_as] = -place
        for name, rows in {r.WORDS: entries, r.ORDER: order, r.PLACE: place}.items():
            if name == r.WORDS or name in output.group.arrays or rows.any():  # an array that it lacks reads as zeros
                output.write(name, "steps", before["steps"], rows)
                self.records[:, r.CHECK] += r.row_sums(rows, self.starts, self.lengths)
        self.records[:, r.CHECK] += r.record_sums(self.records)
        output.append(r.RUNS, "runs", self.records)

        # The first row that the commit uses in each space. Eviction keeps everything from there on.
        used = before | {
            "observations": self.first_observations[0],
            "info": min([before["info"], *self.texts.values()]),
        }
        record = np.array([[*(used[space] for space in SPACES), ticket, 0]], np.int64)
        record[:, -1] = r.record_sums(record)
        output.append(r.COMMITS, "commits", record)

        output.group.stop["steps"] += len(entries)
        output.group.stop["observations"] = int(self.first_observations[-1] + self.lengths[-1]) + 1
        blind = int(np.count_nonzero(self.records[:, r.END] >= r.NO_NEXT))
        output.group = replace(output.group, blind=output.group.blind + blind)
