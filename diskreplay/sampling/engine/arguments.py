"""The arguments of a `Sampler` or a `Dataset`, checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.sampling import checks
from diskreplay.sampling.draw.selector import Selector
from diskreplay.sampling.fill.shape import Shape
from diskreplay.sampling.mix import Mix
from diskreplay.store.image_sizes import as_image_size
from diskreplay.store.view import View


@dataclass
class Settings:
    """`Sampler` describes them. Each is checked whenever it is assigned."""

    source: View | Mix
    batch_size: int
    select: Selector
    shape: Shape
    fields: Any = None
    transforms: Any = None
    image_size: Any = None
    expert_ratio: float | None = None
    shard: tuple[int, int] | None = None
    prefetch: int = 0
    replay_ratio: float | None = None
    working_set: float | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _checked(name, value))

    @property
    def views(self) -> list[View]:
        return list(self.source.sources) if isinstance(self.source, Mix) else [self.source]


def entropy_of(seed: Any) -> int:
    entropy: Any = np.random.SeedSequence(None if seed is None else checks.whole("seed", seed, 0)).entropy
    return int(entropy)


def _checked(name: str, value: Any) -> Any:
    match name:
        case "source" if not isinstance(value, View | Mix):
            raise InvalidType(f"the source is {type(value).__name__}. Give a store from `open`, a view or a Mix.")
        case "batch_size":
            return checks.whole(name, value, 1)
        case "prefetch":
            return checks.whole(name, value, 0)
        case "select":
            return checks.instance(name, value, Selector, "dr.Uniform()")
        case "shape":
            checks.instance(name, value, Shape, "dr.Windows(16)").check_offsets()
        case "fields":
            return checks.names(name, value)
        case "transforms":
            return checks.transforms(value)
        case "image_size":
            return as_image_size(value)
        case "shard":
            return checks.shard(value)
        case "expert_ratio" if value is not None:
            return checks.real(name, value, 0, 1)
        case "working_set" if value is not None:
            return checks.real(name, value, 1)
        case "replay_ratio" if value is not None:
            if checks.real(name, value, 0) == 0:
                raise InvalidInput("replay_ratio is 0, which would allow no batch. Give a positive number, or None.")
            return float(value)
    return value
