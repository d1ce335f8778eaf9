"""What a built-in transform is. A user's is any callable from batch to batch."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np

from diskreplay.sampling.anchors import Anchors
from diskreplay.sampling.shapes import Plan, Shape
from diskreplay.store.view import View

Batch = dict[str, Any]


class Transform(ABC):
    """A transform that draws on its sampler: on its random state, which resumes exactly, or on its stores."""

    adds: tuple[str, ...] = ()
    """The keys that it adds to a batch, which `fields` may therefore name."""

    def start(self, sources: list[View], shape: Shape, fields: Collection[str] | None) -> "Transform":
        """Refuse settings that do not fit the sampler, and return the transform that it is to use."""
        return self

    def look(self, anchors: Anchors, plan: Plan, rng: np.random.Generator) -> dict[Any, np.ndarray]:
        """Read what one source's rows need, while its store holds still. Each array has a row for each anchor."""
        return {}

    @abstractmethod
    def apply(self, batch: Batch, found: dict[Any, np.ndarray], rng: np.random.Generator) -> Batch:
        """Transform a batch, given what `look` found for all its rows."""
