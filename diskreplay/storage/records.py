"""The index arrays of a part, and what their columns mean. All of this is part of the file format."""

import numpy as np
import xxhash

from diskreplay.block import End
from diskreplay.storage.manifest import SPACES, Field

WORDS = "_steps"
"""For each step: its run's number times 4, plus 2 if it is truncated, plus 1 if it is terminated."""
ORDER = "_order"
"""For the n-th step added: its row minus n. A commit groups its steps by episode, so the two can differ."""
PLACE = "_place"
"""The reverse: for the step in row r, the n that it was added as, minus r."""
RUNS = "_runs"
"""A run is consecutive steps of one episode in consecutive rows. Their observations have one more row, after them."""
INFO = "_info"
"""JSON text, which runs point into."""
COMMITS = "_commits"
"""For each commit: the first row it uses in each space, its ticket, and a checksum."""

# The columns of a run's record.
START = 0
"""Its first row."""
SHIFT = 1
"""The row of a step's observation minus the row of the step."""
LENGTH = 2
EPISODE = 3
STEP = 4
"""The number of its first step within the episode."""
END = 5
INFO_START = 6
"""Where in `INFO` the episode's info starts."""
INFO_SIZE = 7
RETURN = 8
"""The bits of the float64 sum of its rewards."""
CHECK = 9

BLIND = 4
"""Added to a run's `End` when the final observation is unknown."""
NO_NEXT = BLIND + int(End.TRUNCATED)
"""A run whose end is this or more has a last step that is not terminated, and whose next observation is unknown."""
TICKET = len(SPACES)
"""The column of a commit's record that has its ticket."""

_INT64 = np.dtype(np.int64)
_INT32 = np.dtype(np.int32)
INDEX: dict[str, tuple[str, Field]] = {
    WORDS: ("steps", Field(_INT64, ())),
    ORDER: ("steps", Field(_INT32, ())),
    PLACE: ("steps", Field(_INT32, ())),
    RUNS: ("runs", Field(_INT64, (CHECK + 1,))),
    INFO: ("info", Field(np.dtype(np.uint8), ())),
    COMMITS: ("commits", Field(_INT64, (TICKET + 2,))),
}

RUN_BITS = 40
"""In memory a run goes by one number: its part's, shifted by this many bits, plus its own."""
RUN_MASK = (1 << RUN_BITS) - 1
_FACTOR = 0x9E3779B97F4A7C15


def record_sums(records: np.ndarray) -> np.ndarray:
    """Checksum all columns but the last. The factors are odd, so any change to one column changes the sum."""
    factors = (2 * np.arange(records.shape[1] - 1, dtype=np.uint64) + 1) * np.uint64(_FACTOR)
    return ((records[:, :-1].view(np.uint64) + np.uint64(1)) @ factors).view(np.int64)


def total_rewards(rewards: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The float64 sum of the rewards from each start to the next. Where a reward is an array, all of it counts."""
    with np.errstate(all="ignore"):
        return np.add.reduceat(rewards, starts, dtype=np.float64).reshape(len(starts), -1).sum(axis=1)


def as_written(value: int, column: int, excess: int) -> int:
    """What `value` was, if it alone changed and made `record_sums` grow by `excess`. Otherwise a random number."""
    return (value - excess * pow((2 * column + 1) * _FACTOR, -1, 1 << 64)) % (1 << 64)


def row_sums(rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The XXH3 of each stretch of contiguous `rows`. A run's checksum adds one for each array to its record's."""
    content = rows.reshape(-1).view(np.uint8).data
    width = rows[:1].nbytes
    bounds = zip((starts * width).tolist(), ((starts + lengths) * width).tolist(), strict=True)
    sums = [xxhash.xxh3_64_intdigest(content[start:stop]) for start, stop in bounds]
    return np.array(sums, np.uint64).view(np.int64)
