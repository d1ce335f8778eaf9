"""Telling the user which episode a read failed in. The storage layer knows only the file."""

from collections.abc import Callable

import numpy as np

from diskreplay.errors import CorruptStore
from diskreplay.storage.messages import in_episode


def name_episode(read: Callable[[np.ndarray], object], addresses: np.ndarray, episodes: np.ndarray) -> None:
    """After `read` has failed on these addresses, find one that fails alone, and raise its error with its episode.

    This returns if none does.
    """
    while len(addresses):
        half = (len(addresses) + 1) // 2
        try:
            read(addresses[:half])
        except CorruptStore as error:
            if half == 1:
                raise in_episode(error, int(episodes[0])) from None
            suspects = slice(half)
        else:
            suspects = slice(half, None)
        addresses = addresses[suspects]
        episodes = episodes[suspects]
