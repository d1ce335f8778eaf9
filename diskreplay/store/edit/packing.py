"""Writing the visible steps of some parts into one new part, as a bulk import would have, and with the same ids."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.block import End, ranges
from diskreplay.storage import layers, run_text
from diskreplay.storage import records as r
from diskreplay.storage.codecs.by_name import RAW, is_lossy
from diskreplay.storage.codecs.cuts import Cuts, Piece
from diskreplay.storage.codecs.encoded import lossy_codec
from diskreplay.storage.codecs.video import VideoCodec
from diskreplay.storage.manifest import TEXT, Field, Part, Span, space_of
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.read.episode_links import previous_episodes
from diskreplay.store.read.rows import damaged_index
from diskreplay.store.read.steps import FoundSteps, find_steps
from diskreplay.store.read.strings import read_strings
from diskreplay.store.staging.buffer import LONGEST_RUN
from diskreplay.store.write.layer_rows import GroupWriter
from diskreplay.store.write.part_rows import PartCommit
from diskreplay.tree import Key

COMMIT_STEPS = 1 << 17
"""The steps of this many ids are regrouped by episode at a time. Each such window becomes a commit of the new part."""
BATCH_BYTES = 16 << 20
_LEAST_COMMITS_IN_RING = 4
"""A ring frees its space a commit at a time."""
_LOSSY_RATIO = 16
"""Lossy images are reckoned to take this many times fewer bytes than their pixels."""


class Packer:
    """Reads through `index`, which must stay at one commit.

    Attributes:
        gaps: Records of the stretches of ids that differ from their packed ones in the new part.
    """

    def __init__(self, index: EpisodeIndex, output: GroupWriter, sources: list[Part], advance: Callable[[int], None]):
        """The `sources` are of one segment, and have the same codecs. `advance` is told of the steps passed."""
        self._index = index
        self._rows = index.rows
        self._output = output
        self._sources = {part.number: part for part in sources}
        self._advance = advance
        self._codecs = _codecs_of(index, sources)
        self._cuts = {key: Cuts() for key, codec in self._codecs.items() if is_lossy(codec)}
        self._spans: list[Span] = []
        self._ticket = 0
        self.gaps: list[np.ndarray] = []

        manifest = self._rows.manifest
        step_bytes = 1
        for key, codec in self._codecs.items():
            row = manifest.fields[key]
            stored = Field(np.dtype(np.uint64), row.shape) if row.dtype == TEXT else row
            output.plan(manifest.array_of(key), space_of(key), stored, codec)
            step_bytes += row.nbytes // (_LOSSY_RATIO if is_lossy(codec) else 1)
        self._batch_steps = max(1, BATCH_BYTES // step_bytes)
        self._window = COMMIT_STEPS
        if manifest.capacity and not sources[0].expert:
            self._window = min(COMMIT_STEPS, max(1, manifest.capacity // _LEAST_COMMITS_IN_RING))

    def pack(self) -> Part:
        """Write everything, and return the new part. It has no steps if all were deleted."""
        for span in self._rows.spans:
            if span["part"] in self._sources:
                self._pack_span(span)
        return replace(self._output.group, spans=tuple(self._spans))

    def _pack_span(self, span: np.void) -> None:
        """Ids may jump from one span to the next, so each span with a visible step becomes one of the new part."""
        source = self._sources[int(span["part"])]
        commit_records = self._commits_of(source)
        stop = self._output.group.stop
        new_span = None
        for low, high in self._windows(span, commit_records):
            packed_ids = np.arange(low, high)
            steps, places = self._visible(find_steps(self._rows, packed_ids))
            if len(places):
                if new_span is None:
                    new_span = Span(stop["steps"], stop["runs"], int(steps.id[0]))
                    self._spans.append(new_span)
                new_ids = new_span.id + stop["steps"] - new_span.step + np.arange(len(places))
                has_moved = new_ids != steps.id
                if has_moved.any():
                    self.gaps.append(layers.stretch_records(steps.id[has_moved], new_ids[has_moved]))

                # The window is as old as the commit that its last step came in, which decides when a ring evicts it.
                last_step = packed_ids[-1] - span["first_id"] + span["first_step"]
                commit = commit_records[commit_records[:, 0].searchsorted(last_step, "right") - 1]
                self._ticket = max(self._ticket, int(commit[r.TICKET]) + source.ticket_offset)
                self._write_commit(steps, places)
            self._advance(len(packed_ids))

    def _windows(self, span: np.void, commit_records: np.ndarray) -> Iterator[tuple[int, int]]:
        """The ranges of packed ids that each become a commit.

        A ring evicts its parts' commits by age, so there no window holds commits between which another part has one.
        """
        manifest = self._rows.manifest
        source = self._sources[int(span["part"])]
        cuts: list[int] = []
        if manifest.capacity and not source.expert:
            tickets = [np.zeros(0, np.int64)]
            for part in manifest.parts.values():
                if part.visible and not part.expert and part.number != source.number:
                    tickets.append(self._commits_of(part)[:, r.TICKET] + part.ticket_offset)
            turns = np.sort(np.concatenate(tickets)).searchsorted(commit_records[:, r.TICKET] + source.ticket_offset)
            ids = commit_records[1:, 0][np.diff(turns) != 0] - span["first_step"] + span["first_id"]
            cuts = ids[(ids > span["low"]) & (ids < span["high"])].tolist()
        for start, stop in pairwise([span["low"], *cuts, span["high"]]):
            for low in range(start, stop, self._window):
                yield low, min(low + self._window, stop)

    def _commits_of(self, part: Part) -> np.ndarray:
        return self._rows.backend.read_rows(part, r.COMMITS, range(part.start["commits"], part.stop["commits"]))

    def _visible(self, steps: FoundSteps) -> tuple[FoundSteps, np.ndarray]:
        """The steps that are neither deleted nor trimmed away, and their episodes' places."""
        index = self._index
        places, known = index.places_of(steps.episode)
        if not known.all():
            raise damaged_index(self._rows)
        is_visible = (steps.number >= index.first[places]) & (steps.number < index.stop[places])
        return steps.only(is_visible), places[is_visible]

    def _write_commit(self, steps: FoundSteps, places: np.ndarray) -> None:
        """Write steps that are given in the order they were added."""
        added_as = places.argsort(kind="stable")
        steps = steps.only(added_as)
        places = places[added_as]
        within_episode = np.arange(len(places)) - places.searchsorted(places)
        starts = np.flatnonzero(within_episode % min(LONGEST_RUN, self._batch_steps) == 0)
        commit = PartCommit(self._output, self._runs(steps, places, starts), within_episode[starts] > 0, {})

        cuts = np.flatnonzero(np.diff(starts // self._batch_steps)) + 1
        for first, stop in pairwise([0, *cuts.tolist(), len(starts)]):
            runs = slice(first, stop)
            strings = self._write_fields(commit, runs, steps)
            self._write_texts(commit, runs, places[starts[runs]], strings)

        flags = steps.entry & (End.TERMINATED | End.TRUNCATED)
        lasts = (starts + commit.lengths - 1)[commit.records[:, r.END] == End.TRUNCATED]
        flags[lasts[flags[lasts] == 0]] = End.TRUNCATED  # a trim has made this the end
        commit.finish(flags, added_as, self._ticket)

    def _runs(self, steps: FoundSteps, places: np.ndarray, starts: np.ndarray) -> np.ndarray:
        records = np.zeros((len(starts), r.INFO_START), np.int64)
        records[:, r.LENGTH] = np.diff(starts, append=len(places))
        records[:, r.EPISODE] = steps.episode[starts]
        records[:, r.STEP] = steps.number[starts]
        is_last = records[:, r.STEP] + records[:, r.LENGTH] == self._index.stop[places[starts]]
        records[is_last, r.END] = self._index.end[places[starts[is_last]]]
        return records

    def _write_fields(self, commit: PartCommit, runs: slice, steps: FoundSteps) -> list[set[str]]:
        """Write the rows of some of a commit's runs. Return the strings that each of them holds."""
        starts = commit.starts[runs]
        lengths = commit.lengths[runs]
        step_addresses = steps.address[starts[0] : starts[-1] + lengths[-1]]

        # A closing observation that the next run shares is read where that run's first step has it.
        afters = np.minimum(starts + lengths, len(steps.id) - 1)
        goes_on = (afters == starts + lengths) & (steps.episode[afters] == steps.episode[starts])
        firsts = commit.first_observations[runs] - commit.first_observations[runs.start]
        observations = np.empty(firsts[-1] + lengths[-1] + 1, np.int64)
        closing = steps.observation[starts + lengths - 1] + 1
        observations[firsts + lengths] = np.where(goes_on, steps.observation[afters], closing)
        observations[ranges(firsts, lengths)] = steps.observation[ranges(starts, lengths)]

        strings: list[set[str]] = [set() for _ in starts]
        for key, codec in self._codecs.items():
            is_observation = space_of(key) == "observations"
            addresses = observations if is_observation else step_addresses
            rows = self._read(key, codec, addresses)
            if key in self._cuts:
                rows = self._cuts[key].mend(rows, self._pieces(commit.records[runs], key))
            if rows.dtype == TEXT:
                texts = read_strings(self._rows, key, rows, addresses)
                own_firsts = firsts if is_observation else starts - starts[0]
                for own, first, count in zip(strings, own_firsts, lengths + is_observation, strict=True):
                    own.update(texts[first : first + count].ravel().tolist())
            commit.write_field(key, self._rows.manifest.array_of(key), rows, runs)
        return strings

    def _pieces(self, records: np.ndarray, key: Key) -> Iterator[Piece]:
        """What each run holds of a field."""
        episodes, firsts, lengths = records[:, [r.EPISODE, r.STEP, r.LENGTH]].T
        places, _ = self._index.places_of(episodes)
        rows = lengths + (space_of(key) == "observations")
        columns = episodes, rows, firsts == self._index.first[places], self._index.stop[places] - firsts - lengths
        return map(Piece, *(column.tolist() for column in columns))

    def _read(self, key: Key, codec: str, addresses: np.ndarray) -> Any:
        if is_lossy(codec):
            return self._rows.snapshot.columns[key].scan_encoded(addresses, codec)
        return self._rows.scan(key, addresses)

    def _write_texts(self, commit: PartCommit, runs: slice, places: np.ndarray, strings: list[set[str]]) -> None:
        records = commit.records[runs]
        infos, which = read_infos(self._index, places)
        previous = previous_episodes(self._index, places)
        distances = np.where((previous >= 0) & (records[:, r.STEP] == 0), records[:, r.EPISODE] - previous, 0)
        has_info = np.array([bool(info) for info in infos])[which]
        with_text = np.flatnonzero(has_info | (distances > 0) | np.array([bool(own) for own in strings]))
        contents = []
        for run in with_text.tolist():
            listed = sorted(strings[run] - {""}, key=run_text.hash_of)
            contents.append(run_text.compose(infos[which[run]], int(distances[run]), listed))
        commit.write_texts((runs.start + with_text).tolist(), contents)


def shares_frames(index: EpisodeIndex, part: Part, places: np.ndarray) -> bool:
    """Whether one of these episodes of a part starts or ends between key frames.

    It then holds frames of the episode beside it in the video, which may have gone to another part.
    """
    lossy = {key: name for key, name in _codecs_of(index, [part]).items() if is_lossy(name)}
    videos = {key: name for key, name in lossy.items() if isinstance(lossy_codec(name), VideoCodec)}
    if not videos:
        return False
    firsts = index.stretches(places, index.first[places], index.first[places] + 1)
    lasts = index.stretches(places, index.stop[places] - 1, index.stop[places])
    for key, name in videos.items():
        codec = lossy_codec(name)
        is_observation = space_of(key) == "observations"
        edges = (firsts.observations, lasts.observations + 1) if is_observation else (firsts.addresses, lasts.addresses)
        for addresses in np.column_stack(edges):
            rows = index.rows.snapshot.columns[key].scan_encoded(addresses, name)
            if rows is not None and (len(rows.frames[0]) > 1 or codec.holds_later_images(rows.frames[1])):
                return True
    return False


def _codecs_of(index: EpisodeIndex, sources: list[Part]) -> dict[Key, str]:
    """The codec of each field that the sources have values of. Edited images are pixels, and are not made lossy."""
    rows = index.rows
    codecs = {}
    for key in rows.manifest.fields:
        name = rows.manifest.array_of(key)
        stored = next((part.arrays[name].codec for part in sources if name in part.arrays), None)
        if key in rows.edits.overlays:
            codecs[key] = "zstd" if stored and is_lossy(stored) else stored or RAW
        elif stored:
            codecs[key] = stored
    return codecs
