"""Every item equally likely."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from diskreplay.sampling.selector import Chooser, Draw, Selector, Setting, too_few


@dataclass(frozen=True)
class Uniform(Selector):
    """Draw each batch at random. With `replace=False`, no source gives an item twice in one batch."""

    replace: bool = True

    def start(self, setting: Setting) -> Chooser:
        return _Uniform(setting, self.replace)


class _Uniform(Chooser):
    def __init__(self, setting: Setting, replace: bool):
        super().__init__(setting)
        self._replace = replace

    def draw(self, size: int, quotas: Callable[[int, list[int]], list[int]]) -> Draw:
        return self._draw(size, quotas, 1)

    def foresee(self, size: int, quotas: Callable[[int, list[int]], list[int]], batches: int) -> Draw | None:
        if not self._replace:
            return None
        generator = self.setting.rng.bit_generator
        state = generator.state
        try:
            return self._draw(size, quotas, batches)
        finally:
            generator.state = state

    def skip(self, size: int) -> None:
        self.setting.rng.bit_generator.advance(size)  # type: ignore[attr-defined]

    def _draw(self, size: int, quotas: Callable[[int, list[int]], list[int]], batches: int) -> Draw:
        setting, available, draw, done = self.setting, self.available(), {}, 0
        counts = quotas(size, available)
        shares = setting.rng.random((batches, size)) if self._replace else None
        for position, count in enumerate(counts):
            if not count:
                continue
            if shares is not None:  # twice as fast as `integers`, and as good below 2**40 items
                own = shares if count == size else shares[:, done : done + count]
                numbers, done = (own * float(available[position])).astype(np.int64).ravel(), done + count
            elif count <= available[position]:
                numbers = setting.rng.choice(available[position], count, replace=False)
            else:
                raise too_few(self.pools[position], available[position], count)
            draw[position] = self.pools[position].pick(
                numbers * setting.world + setting.rank if setting.world > 1 else numbers
            )
        return draw
