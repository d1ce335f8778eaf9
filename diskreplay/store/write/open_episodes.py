"""The episodes that a writer is in the middle of: where each one is, and the observation it must go on from."""

from collections.abc import Collection
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

import numpy as np

from diskreplay.store.staging.buffer import Buffer
from diskreplay.store.write.block_links import BlockLinks

NEXT_ID, STOP_ID = range(2)
"""A writer's leased episode ids are two numbers: the next to hand out, and the first that is not its own."""

ENV_EPISODE, ENV_STEP = range(2)
"""The rows of `EnvProgress.table`."""
_CUT = np.array([[-1], [0]], np.int64)


@dataclass(slots=True)
class EpisodeProgress:
    """How far one source of steps has come. It has an open episode while `step` is positive.

    Otherwise `episode` is the one that it has just ended, which its next will follow, or -1 after a cut.
    """

    episode: int = -1
    step: int = 0
    last: list[bytes] = field(default_factory=list)
    """The bytes of each array of its last next observation."""

    def open_episodes(self) -> tuple[int, ...]:
        return (self.episode,) if self.step else ()

    def cut(self) -> None:
        self.step = 0
        self.episode = -1


class EnvProgress:
    """A `EpisodeProgress` for each row of `add_batch`, as arrays with an entry for each env."""

    def __init__(self) -> None:
        self.table = np.zeros((2, 0), np.int64)
        self.last = np.zeros(0, np.uint8)
        """The bytes of each env's last next observation, one env after another."""

    def grow(self, envs: int, observation_bytes: int) -> None:
        """Make room for so many envs."""
        last = np.pad(self.last, (0, envs * observation_bytes - len(self.last)))
        table = np.hstack([self.table, _CUT.repeat(envs - self.table.shape[1], axis=1)])
        self.last = last
        self.table = table

    def cut(self, envs: np.ndarray) -> None:
        """End these envs' episodes. Envs that have never added a step are ignored."""
        known = np.arange(self.table.shape[1])
        self.table[:, np.isin(known, envs)] = _CUT


class OpenEpisodes:
    """The sources of steps in one segment. None continues or cuts another's episode."""

    def __init__(self) -> None:
        self.single = EpisodeProgress()
        """That of `Store.add`."""
        self.blocks = EpisodeProgress()
        self.encoded = EpisodeProgress()
        """The progress of blocks with `Encoded` fields, whose episodes are in another part than the rest."""
        self.encoded_buffer: Buffer | None = None
        """The buffer that the last such block went through."""
        self.others: WeakKeyDictionary[object, EpisodeProgress] = WeakKeyDictionary()
        """The progress of each `Take` or `Stream` that adds as `Store.add` does."""
        self.envs = EnvProgress()
        self._rows: WeakKeyDictionary[object, np.ndarray] = WeakKeyDictionary()
        """For each caller of `add_batch`, the env of each of its rows. This object stands for the store's own."""
        self._last_asked: tuple[ref[object] | None, np.ndarray, int] = (None, np.zeros(0, np.int64), 0)
        self.block_links = BlockLinks()

    def envs_of(self, stream: object, count: int) -> tuple[np.ndarray, int]:
        """Return the envs of a caller's first `count` rows, and a number above them all.

        A row gets the lowest env that no caller has, and keeps it until its caller is dropped.
        """
        caller = stream or self
        last, envs, limit = self._last_asked
        if last is not None and last() is caller and len(envs) == count:
            return envs, limit
        envs = self._rows.get(caller, np.zeros(0, np.int64))
        if len(envs) < count:
            taken = np.concatenate([envs, *self._rows.values()])
            new = np.setdiff1d(np.arange(len(taken) + count), taken)[: count - len(envs)]
            self.envs.cut(new)
            envs = self._rows[caller] = np.concatenate([envs, new])
        self._last_asked = ref(caller), envs[:count], int(envs.max(initial=0)) + 1
        return self._last_asked[1:]

    def open_episodes(self) -> tuple[int, ...]:
        lone = [progress.episode for progress in (self.single, self.blocks, *self.others.values()) if progress.step]
        episodes, steps = self.envs.table
        return (*lone, *episodes[steps > 0].tolist())

    def cut(self, episodes: Collection[int] | None = None) -> None:
        """End these open episodes, or all."""
        for progress in self.encoded, self.single, self.blocks, *self.others.values():
            if episodes is None or progress.episode in episodes:
                progress.cut()
        chosen = slice(None) if episodes is None else np.isin(self.envs.table[ENV_EPISODE], list(episodes))
        self.envs.table[:, chosen] = _CUT

    def cut_rows(self, stream: object, rows: np.ndarray | None) -> None:
        """End the episodes of these rows of a caller of `add_batch`, or of all. Rows that it lacks are ignored."""
        envs = self._rows.get(stream or self, np.zeros(0, np.int64))
        self.envs.cut(envs if rows is None else envs[np.isin(np.arange(len(envs)), rows)])
