"""Items: what a selector chooses. Each is a step, the *anchor*, around which a shape reads the item's rows."""

from typing import NamedTuple

import numpy as np

from diskreplay.store.read.episode_index import STEP_BITS, EpisodeIndex

WHOLE_EPISODES = 1 << STEP_BITS
"""A stride so long that only an episode's first step anchors an item."""

Items = np.ndarray
"""An int64 array with a row for each item, and these columns."""
PLACE = 0  # that of its episode in the index. It holds until the next sync.
EPISODE = 1  # the episode's id
ANCHOR = 2  # the step's number there. Padding lets it lie past the episode's end.
CHANCE = 3  # the bits of a float64: how often it is expected in such a batch, if its selector says
ITEM_COLUMNS = 4
NO_ITEMS = np.zeros((0, ITEM_COLUMNS), np.int64)

Draw = dict[int, Items]
"""One batch's items, under their pools' positions, which rise."""


class ItemRule(NamedTuple):
    """Which steps anchor an item: every `stride`-th of an episode, if `lag` more rows follow it.

    Padding can make `lag` negative. Anchors then lie past the episode's end as well, and go by its last step's id.
    """

    lag: int = 0
    stride: int = 1
    needs_next: bool = False
    """Whether a last step with no next observation is left out."""
    length: int = 1
    """How many steps an item spans, from its first row to its last."""
    across: bool = False
    """Whether the rows that follow may be those of the env's next episodes."""


class FrozenItems(NamedTuple):
    """A pool's items at one moment, in groups whose anchors are a stride apart."""

    firsts: np.ndarray
    """Each group's first anchor."""
    stops: np.ndarray
    """The running total of items."""
    episodes: np.ndarray | None
    """Each group's episode. States of release 0.2 and earlier may have none, and ids of steps in `firsts`."""


class AnchorRanges(NamedTuple):
    """Items in bulk: all of a pool's from the anchor in `firsts` to that in `lasts`, in the episode at `places`."""

    places: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray


def items_at(index: EpisodeIndex, places: np.ndarray, anchors: np.ndarray) -> Items:
    items = np.zeros((len(places), ITEM_COLUMNS), np.int64)
    items[:, PLACE] = places
    items[:, EPISODE] = index.ids[places]
    items[:, ANCHOR] = anchors
    return items


def chances(items: Items) -> np.ndarray:
    """A view, which can be assigned to."""
    return items[:, CHANCE].view(np.float64)
