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
        setting, available, draw = self.setting, self.available(), {}
        for position, count in enumerate(quotas(size, available)):
            if not count:
                continue
            if self._replace:  # twice as fast as `integers`, and as good below 2**40 items
                numbers = (setting.rng.random(count) * available[position]).astype(np.int64)
            elif count <= available[position]:
                numbers = setting.rng.choice(available[position], count, replace=False)
            else:
                raise too_few(self.pools[position], available[position], count)
            draw[position] = self.pools[position].pick(
                numbers * setting.world + setting.rank if setting.world > 1 else numbers
            )
        return draw
