"""The episodes that a writer is in the middle of: where each one is, and the observation it must go on from."""

from dataclasses import dataclass, field

import numpy as np

from diskreplay.store.write.block_links import BlockLinks
from diskreplay.store.write.buffer import Buffer

NEXT_ID, STOP_ID = range(2)
"""A writer's leased episode ids are two numbers: the next to hand out, and the first that is not its own."""

ENV_EPISODE, ENV_STEP = range(2)
"""The rows of `EnvProgress.table`."""
_CUT = np.array([[-1], [0]], np.int64)


@dataclass(slots=True)
class Progress:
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
    """A `Progress` for each row of `add_batch`, as arrays with an entry for each env."""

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


class Streams:
    """The sources of one segment: `add`, `add_block`, and each env of `add_batch`. None continues another's episode."""

    def __init__(self) -> None:
        self.single = Progress()
        self.blocks = Progress()
        self.envs = EnvProgress()
        self.encoded = Progress()
        """The progress of blocks with `Encoded` fields, whose episodes are in another part than the rest."""
        self.encoded_buffer: Buffer | None = None
        """The buffer that the last such block went through."""
        self.takes: dict[int, Progress] = {}
        """The progress of each `Take` that is being recorded."""
        self.block_links = BlockLinks()

    def open_episodes(self) -> tuple[int, ...]:
        lone = [progress.episode for progress in (self.single, self.blocks, *self.takes.values()) if progress.step]
        episodes, steps = self.envs.table
        return (*lone, *episodes[steps > 0].tolist())

    def cut(self) -> None:
        self.encoded.cut()
        self.single.cut()
        self.blocks.cut()
        for progress in self.takes.values():
            progress.cut()
        self.envs.table[:] = _CUT
