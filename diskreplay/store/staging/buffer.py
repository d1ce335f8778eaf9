"""The steps that make up one commit, laid out in RAM like a part on disk so that one read path serves both.

Three modules add steps to a buffer: `add_step`, `add_batch` and `add_block`. They all keep one rule, since a signal
handler may commit the buffer at any moment, and Ctrl-C may stop them at any moment:

1. Write the values into free rows, which nobody reads.
2. If the buffer is still open, count the rows, all at once. If a commit has sealed it, start again in the next one.

"All at once" is one call of compiled code, or plain assignments with no call, loop or branch among them. Python looks
for signals only at those.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from diskreplay.block import Info
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.codecs.lossy import Frames
from diskreplay.storage.manifest import Part
from diskreplay.storage.records import END, EPISODE, INFO_START, LENGTH, ORDER, PLACE, RUN_BITS, RUNS, WORDS
from diskreplay.store.schema import STRINGS
from diskreplay.store.staging.arena import Arena
from diskreplay.store.staging.staged_strings import StagedStrings
from diskreplay.tree import Key

LONGEST_RUN = 2048
"""A run has one checksum, so this is the most steps that one damaged byte can cost in a repair."""

DISTANCE = INFO_START
"""A staged run has no text yet. In that column it has its episode's id minus its predecessor's, or 0 for none."""

IS_OPEN, COUNT, RUN_COUNT, STEPS_TOP, OBSERVATIONS_TOP = range(5)
"""A buffer's `counters`: 1 until it is sealed; its steps; its runs; its first free step row and observation row."""

LANE_RUN, LANE_STEP_ROW, LANE_OBSERVATION_ROW, LANE_STOP = range(4)
"""A buffer's `lanes` have for each env: its run, or -1; its next free rows; and the row at which its lane ends."""


class Buffer:
    """The steps of one part that make up one commit.

    Attributes:
        quarter: Which quarter of the arena it has. A segment's buffers take turns in two of them.
        part: The number of its part.
        first_step: The part's number for its first step.
        run: The part's number for its first run.
        id: The id of its first step. Ids count up in the order that steps are added.
        previous: The episode of the run before its first, whose closing observation the first may share.
        address: The negative address of its first row in the arena's arrays.
        data: Its share of each of the arena's arrays.
        records: Its runs, with the columns that `storage.records` names.
        lanes: Rows set aside for each env of `add_batch`, which keep that env's steps together. None until then.
        stage_batch: From then on too, the compiled loop of `add_batch` with this buffer's arguments.
        encoded: The rows of the fields that came encoded, which the arena lacks. See `pass_through`.
        closing_frames: For each lossy array of observations, the frames that runs of open episodes ended on, by
            episode and step. A part's buffers share one dict, which their commits fill.
    """

    def __init__(self, arena: Arena, quarter: int, part: Part, first_step: int, run: int, id: int):
        self.arena = arena
        self.quarter = quarter
        self.slots = arena.slots
        self.part = part.number
        self.first_step = first_step
        self.run = run
        self.id = id
        self.previous = -1
        self.is_usable = id + self.slots <= part.lease
        """False if the part has leased too few ids to fill it, or once an edit has replaced one of its fields."""

        self.first_row = quarter * self.slots
        self.address = self.first_row - 4 * self.slots
        own_rows = slice(self.first_row, self.first_row + self.slots)
        self.data = {key: array[own_rows] for key, array in arena.arrays.items()}
        self.records = self.data[RUNS]
        self.lanes: np.ndarray | None = None
        self.stage_batch: Callable[..., bool] | None = None
        self.encoded: dict[Key, Encoded] = {}
        self.closing_frames: dict[str, dict[tuple[int, int], Frames]] = {}

        self.counters = np.zeros(5, np.int64)
        self.counters[IS_OPEN] = 1
        self.single_run = -1
        """The run of the last step that `add` put here."""
        self.single_episode = -1
        self.single_top = -1
        """The first free observation row after that step. Its run can go on as long as that row stays the first."""

        # Python reads and writes single numbers through a memoryview in half the time that NumPy takes.
        self.numbers: Any = self.counters.data
        self.words: Any = self.data[WORDS].data
        self.order: Any = self.data[ORDER].data
        self.place: Any = self.data[PLACE].data
        self.lengths: Any = self.records[:, LENGTH].data
        self.ends: Any = self.records[:, END].data

        self.infos = StagedInfos(self, {})
        self.strings = StagedStrings()

    @classmethod
    def first(cls, arena: Arena, part: Part) -> "Buffer":
        """Return a buffer for the steps that come after those which `part` has."""
        first_step = part.stop["steps"]
        span = part.spans[-1]
        return cls(arena, 2 * part.expert, part, first_step, part.stop["runs"], span.id + first_step - span.step)

    def following(self, part: Part) -> "Buffer":
        """Return a buffer for the steps that come after this one's, in the segment's other quarter."""
        first_step = self.first_step + self.count
        return Buffer(self.arena, self.quarter ^ 1, part, first_step, self.run + self.runs, self.id + self.count)

    def carry_on_from(self, before: "Buffer", open_episodes: Iterable[int]) -> None:
        """Take over what the episodes that are open in the buffer before need."""
        self.previous = int(before.records[before.runs - 1, EPISODE]) if before.runs else before.previous
        self.closing_frames = before.closing_frames
        infos = before.infos.by_episode()
        self.infos = StagedInfos(self, {episode: infos[episode] for episode in open_episodes if episode in infos})

    @property
    def count(self) -> int:
        """The number of steps."""
        return self.numbers[COUNT]

    @property
    def runs(self) -> int:
        """The number of runs."""
        return self.numbers[RUN_COUNT]

    @property
    def free_rows(self) -> int:
        """How many more observations fit. Steps never need more rows than their observations do."""
        return self.slots - self.numbers[OBSERVATIONS_TOP]

    def as_rows(self, values: np.ndarray) -> np.ndarray:
        """Return values that have been cast to their field, as this buffer holds them."""
        return self.strings.rows_for(values) if values.dtype == STRINGS else values

    def seal(self) -> None:
        """Take no more steps."""
        self.numbers[IS_OPEN] = 0

    def find_runs(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For runs named by their part and their number there: the positions of those it has, and their records."""
        numbers = runs - (self.part << RUN_BITS | self.run)
        positions = np.flatnonzero((numbers >= 0) & (numbers < self.runs))
        return positions, self.records[numbers[positions]]

    def first_growing(self) -> int:
        """The part's number for the first run here that may still grow."""
        single_goes_on = self.single_top == self.numbers[OBSERVATIONS_TOP]
        first = self.single_run if single_goes_on else self.runs
        if self.lanes is not None:
            runs = self.lanes[LANE_RUN]
            first = int(runs.min(initial=first, where=runs >= 0))
        return self.run + first


class StagedInfos:
    """The info of a buffer's episodes.

    An add does not know its steps' episodes until it has counted them, and by then a signal handler may commit. So it
    leaves a note beforehand, by the number of the step, and a note holds from the moment that its step is counted.
    """

    def __init__(self, buffer: Buffer, inherited: dict[int, Info]):
        # The arrays and not the buffer, so that no reference cycle keeps an arena alive.
        self._data = buffer.data
        self._counters = buffer.counters
        self._first_run = buffer.run
        self._infos = inherited
        self._notes: list[tuple[int, Info]] = []
        self._merged = 0
        """How many of the notes are in `_infos`."""

    def note(self, step: int, info: Info) -> None:
        """Merge `info` into that of a step's episode, once the buffer has counted that step."""
        self._notes.append((step, info))

    def drop_uncounted(self) -> None:
        """Forget the notes of an add that did not get as far as counting its steps."""
        while self._notes and self._notes[-1][0] >= self._counters[COUNT]:
            self._notes.pop()

    def count_changes(self) -> int:
        """How many steps have brought info."""
        if self._merged < len(self._notes):
            self._up_to_date()
        return self._merged

    def of(self, episode: int) -> Info:
        """It must not be changed."""
        return self._up_to_date().get(episode, {})

    def by_episode(self) -> dict[int, Info]:
        return dict(self._up_to_date())

    def _up_to_date(self) -> dict[int, Info]:
        """Merge the new notes. Doing that twice gives the same result, so it may be interrupted."""
        merged = self._merged
        count = int(self._counters[COUNT])
        notes = [note for note in self._notes[merged:] if note[0] < count]
        if notes:
            steps = np.array([step for step, _ in notes])
            rows = steps + self._data[ORDER][steps]
            runs = (self._data[WORDS][rows] >> 2) - self._first_run
            episodes = self._data[RUNS][runs, EPISODE].tolist()
            for episode, (_, info) in zip(episodes, notes, strict=True):
                self._infos[episode] = self._infos.get(episode, {}) | info
            self._merged = merged + len(notes)
        return self._infos
