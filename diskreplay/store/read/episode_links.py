"""Each episode's predecessor: the episode that the same env ended right before it, with no gap in the recording."""

import numpy as np

from diskreplay.storage import run_text
from diskreplay.store.read.episode_index import EpisodeIndex
from diskreplay.store.read.episode_info import read_run_texts
from diskreplay.store.read.episode_table import LIST_START, OLDEST_RUN, RUN
from diskreplay.store.write.buffer import DISTANCE


def previous_episodes(index: EpisodeIndex, places: np.ndarray) -> np.ndarray:
    """Return the id of each episode's predecessor, which may be gone, or -1. Call this with the index in sync.

    Only an episode's first run names it, so it is -1 too once that run is evicted. It is also -1 where a trim or a
    deletion has opened a gap between the two.
    """
    rows = index.rows
    runs = index.entries[RUN, index.episodes[LIST_START, places]]
    kept = np.flatnonzero(runs == index.episodes[OLDEST_RUN, places])
    runs = runs[kept]

    texts, which = read_run_texts(rows, runs, run_text.LONGEST_DISTANCE)
    found = np.array([run_text.distance_of(text) for text in texts], np.int64)[which]
    for buffer in rows.staged:
        positions, records = buffer.find_runs(runs)
        found[positions] = records[:, DISTANCE]

    distances = np.zeros(len(places), np.int64)
    distances[kept] = found
    previous = np.where(distances > 0, index.id[places] - distances, -1)
    if index.has_stored_rows:
        theirs, known = index.places_of(previous)
        lost_tail = known & (index.stop[theirs] < index.stored_stop[theirs])
        previous[lost_tail | (index.origin[places] > 0)] = -1
    return previous
