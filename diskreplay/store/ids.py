"""The one check of the step ids and episode ids that users give."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.errors import InvalidType
from diskreplay.store.schema import as_array

_INT64 = np.dtype(np.int64)


def as_ids(given: Any, highest: Callable[[], int]) -> np.ndarray:
    """Return ids as contiguous int64, in the shape that they were given in.

    Args:
        given: A number, a list, or an array of any library.
        highest: Gives the highest id in use. Ids of a dtype that cannot hold it may have wrapped round.
    """
    if type(given) is np.ndarray and given.dtype == _INT64 and given.flags.carray:
        return given
    if np.ma.is_masked(given):
        raise InvalidType("some of the ids are masked. Leave those out, as ids.compressed() does.")
    array = as_array(("ids",), given)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidType(
            f'the ids are {array.dtype}. Give whole numbers, as batch["id"] and store.episodes["id"] have.'
        )
    if array.size and array.itemsize < 8 and np.iinfo(array.dtype).max < highest():
        raise InvalidType(
            f"the ids are {array.dtype}, which cannot hold this store's, so they may now name other steps or episodes. "
            "Keep them as int64. JAX narrows them: move batches with diskreplay.integrations.jax.to_jax."
        )
    return array.astype(np.int64, order="C")
