"""Encoding a buffer's images with a lossy codec, so that each gets exactly one stored value."""

import numpy as np

from diskreplay.block import End, ranges
from diskreplay.storage import records as r
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.manifest import Field, space_of
from diskreplay.store.staging.buffer import Buffer
from diskreplay.tree import Key


def encode_staged(buffer: Buffer, key: Key, codec: str, open_episodes: tuple[int, ...]) -> Encoded:
    """Return a field's rows where the buffer has them. The rows between runs have no frames.

    Each run starts a group of frames, so no episode depends on another.
    """
    pixels = buffer.data[key]
    records = buffer.records[: buffer.runs]
    firsts = records[:, r.START] - buffer.first_step
    counts = records[:, r.LENGTH]
    is_observation = space_of(key) == "observations"
    if is_observation:
        goes_on = (records[:, r.STEP] > 0) & (not buffer.arena.by_flags)
        has_closing_row = records[:, r.END] < r.BLIND
        firsts = firsts + records[:, r.SHIFT] + goes_on
        counts = counts - goes_on + has_closing_row

    rows = ranges(firsts, counts)
    frames = np.empty(buffer.slots, object)
    if len(rows):
        are_consecutive = (np.diff(rows) == 1).all()
        images = pixels[rows[0] : rows[-1] + 1] if are_consecutive else pixels[rows]
        frames[rows] = Encoded.from_pixels(codec, images, counts.cumsum().tolist()).frames
    if is_observation:
        _fill_repeated_observations(buffer, key, codec, frames, open_episodes)
    return Encoded(codec, Field(pixels.dtype, pixels.shape[1:]), frames)


def _fill_repeated_observations(
    buffer: Buffer, key: Key, codec: str, frames: np.ndarray, open_episodes: tuple[int, ...]
) -> None:
    """Give the rows that repeat an earlier observation its frames. Encoding it again would give it a second value.

    A run that goes on with an episode starts on the closing row of the run before, which may be in an earlier commit.
    An unknown final observation repeats the row before it.
    """
    closing = buffer.closing_frames.setdefault(buffer.arena.names[key], {})
    first_steps: dict[int, int] = {}
    for record in buffer.records[: buffer.runs].tolist():
        episode = record[r.EPISODE]
        step = record[r.STEP]
        length = record[r.LENGTH]
        first = record[r.START] - buffer.first_step + record[r.SHIFT]
        first_steps.setdefault(episode, step)
        goes_on = step and not buffer.arena.by_flags
        if goes_on and (episode, step) in closing:
            frames[first] = closing[episode, step]
        elif goes_on:  # the run before had no closing observation
            frames[first] = Encoded.from_pixels(codec, buffer.data[key][first : first + 1]).frames[0]
        if record[r.END] >= r.BLIND:
            frames[first + length] = frames[first + length - 1]
        if record[r.END] == End.OPEN:
            closing[episode, step + length] = frames[first + length]

    # What this commit has used stays, since it may fail and be written again.
    needed_from = dict.fromkeys(open_episodes, 0) | first_steps
    for episode, step in list(closing):
        if episode not in needed_from or step < needed_from[episode]:
            del closing[episode, step]
