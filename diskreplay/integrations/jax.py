"""JAX: batches on a device, with their ids left whole."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.optional import require

jax = require("jax", "jax")

__all__ = ["to_jax"]

_ON_THE_HOST = ("id", "episode", "row_id")


def to_jax(batch: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
    """Return a batch as JAX arrays, nested the same way.

    Unless 64-bit types are enabled, JAX narrows int64 to int32 without a word, and a narrowed id names another step.
    So `id`, `episode` and `row_id` stay on the host, as NumPy int64, and so do text and any other integers that do
    not fit. Take ids from this batch, and not from what a jitted function returns.

    Args:
        batch: What a sampler gave.
        device: A device or a sharding, as for `jax.device_put`. None is JAX's default.

    Example:
        ```python
        batch = to_jax(sampler.sample())
        state, errors = update(state, batch)
        sampler.update_priorities(batch["id"], errors)
        ```
    """

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: convert(child) for name, child in value.items()}
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        return value if isinstance(value, np.ndarray) and not _fits(value) else jax.device_put(value, device)

    return {name: value if name in _ON_THE_HOST else convert(value) for name, value in batch.items()}


def _fits(values: np.ndarray) -> bool:
    if values.dtype.kind in "iu" and values.itemsize == 8:
        return bool((values.astype(jax.dtypes.canonicalize_dtype(values.dtype)) == values).all())
    return values.dtype.kind not in "OSU"
