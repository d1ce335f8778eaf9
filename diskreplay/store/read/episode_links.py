"""Each episode's predecessor: the episode that the same env ended right before it, with no gap in the recording."""

import numpy as np

from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_info import read_run_texts
from diskreplay.store.staging.buffer import DISTANCE


def recorded_previous(index: EpisodeIndex, places: np.ndarray) -> np.ndarray:
    """Return the id of each episode's predecessor, which may be gone, or -1. Call this with the index in sync.

    Only an episode's first run names it, so it is -1 too once that run is evicted.
    """
    rows = index.rows
    runs = index.first_runs(places)
    numbers, which = np.unique(runs >> r.RUN_BITS, return_inverse=True)
    oldest_runs = np.array([rows.manifest.parts[number].start["runs"] for number in numbers.tolist()], np.int64)
    kept = np.flatnonzero(runs & r.RUN_MASK >= oldest_runs[which])
    runs = runs[kept]

    texts, which = read_run_texts(rows, runs, run_text.LONGEST_DISTANCE)
    found = np.array([run_text.distance_of(text) for text in texts], np.int64)[which]
    for buffer in rows.staged:
        positions, records = buffer.find_runs(runs)
        found[positions] = records[:, DISTANCE]

    distances = np.zeros(len(places), np.int64)
    distances[kept] = found
    return np.where(distances > 0, index.ids[places] - distances, -1)


def previous_episodes(index: EpisodeIndex, places: np.ndarray) -> np.ndarray:
    """`recorded_previous`, with -1 also where a trim or a deletion has opened a gap between the two."""
    previous = recorded_previous(index, places)
    theirs, known = index.places_of(previous)
    has_lost_tail = known & (index.stop[theirs] < index.stored_stop[theirs])
    previous[has_lost_tail | (index.origin[places] > 0)] = -1
    return previous
