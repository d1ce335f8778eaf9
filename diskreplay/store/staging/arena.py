"""The bounded RAM in which new steps wait for their commit."""

import mmap
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from diskreplay.storage.manifest import Field, Manifest
from diskreplay.storage.records import INDEX, ORDER, PLACE, RUNS, WORDS
from diskreplay.store import claims
from diskreplay.tree import Key

BUFFER_BYTES = 32 << 20
LANE_STEPS = 16
"""Each commit repeats one observation an env, so buffers grow until each env has room for this many steps."""

_LEAST_BYTES = 4 << 20
_MOST_BYTES = 256 << 20
_INDEX_BYTES = 56
"""What a step is reckoned to take in the index arrays."""
_ALIGNMENT = 64
_CAMERA_BYTES = 256 << 10
"""Rows of this size are taken to come from a camera, whose adds have a tick to keep."""


class Arena:
    """The memory of four buffers: for each segment, one that fills while the other is being committed.

    There is an array for each field and each index array, and each buffer has a quarter of every array. Readers give
    staged rows negative addresses, which index these arrays from their ends. Rows that are never written take no RAM.

    Attributes:
        fields: The fields that it holds. A new field needs a new arena.
        names: The array that each field's rows go to, even if the field is renamed or dropped meanwhile.
        envs: The most rows that one `add_batch` may have.
        by_flags: Whether a run may start on another observation than its episode's last run closed on.
        slots: The rows in each buffer.
        memory: The bytes of all the arrays, so that a compiled loop can copy rows without knowing their dtypes.
        offsets: Where each array starts in `memory`.
    """

    def __init__(self, manifest: Manifest, envs: int, by_flags: bool, without: Collection[Key] = ()):
        fields = {key: row for key, row in manifest.fields.items() if key not in without}
        self.fields = fields
        self.names = {key: manifest.array_of(key) for key in manifest.fields}
        self._renamed = manifest.renamed
        self.envs = envs
        self.by_flags = by_flags
        self.slots = _count_slots(fields, manifest.capacity, envs)

        rows: dict[Any, Field] = dict(fields)
        for name in (WORDS, ORDER, PLACE, RUNS):
            rows[name] = INDEX[name][1]
        self.memory, self.offsets, self.arrays = _allocate(rows, 4 * self.slots)

        # What `add` and `add_batch` have worked out about the calls they have seen, so as not to do it for every step.
        self.step_plans: dict[Any, Any] = {}
        self.batch_layouts: dict[Any, Any] = {}

    def has_names_of(self, manifest: Manifest) -> bool:
        """False once a field has been renamed or dropped."""
        return self._renamed == manifest.renamed

    def has_replaced_field(self, manifest: Manifest) -> bool:
        """Whether the name of one of its fields has been given to another field, whose rows it would misplace."""
        return not self.has_names_of(manifest) and any(
            key in manifest.fields and manifest.array_of(key) != array for key, array in self.names.items()
        )

    def arrays_as_in(self, manifest: Manifest) -> dict[Any, np.ndarray]:
        """Its arrays, under the keys that their fields have in `manifest`."""
        if self.has_names_of(manifest):
            return self.arrays
        keys = {manifest.array_of(key): key for key in manifest.fields}
        fields = {keys[self.names[key]]: self.arrays[key] for key in self.fields if self.names[key] in keys}
        return fields | {name: array for name, array in self.arrays.items() if name not in self.names}


def _allocate(rows: Mapping[Any, Field], count: int) -> tuple[np.ndarray, dict[Any, int], dict[Any, np.ndarray]]:
    """Make arrays of `count` zeroed rows in one block of bytes. Return the block, their offsets in it, and them."""
    offsets = {}
    size = 0
    for key, row in rows.items():
        offsets[key] = size
        size += count * row.nbytes
        size += -size % _ALIGNMENT
    if any(row.nbytes >= _CAMERA_BYTES for row in rows.values()):
        # NumPy would ask for huge pages. Each takes milliseconds to clear, and an add may touch one in every array.
        memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    else:
        memory = np.zeros(size, np.uint8)
    arrays = {}
    for key, row in rows.items():
        content = memory[offsets[key] : offsets[key] + count * row.nbytes]
        arrays[key] = content.view(row.dtype).reshape(count, *row.shape)
    return memory, offsets, arrays


def _count_slots(fields: Mapping[Key, Field], capacity: int | None, envs: int) -> int:
    step_bytes = _INDEX_BYTES + sum(field.nbytes for field in fields.values())
    slots = min(BUFFER_BYTES // step_bytes, claims.LEASE // 2)  # a part is sure to have ids for so many
    if capacity:
        # A ring frees its disk space a commit at a time, so its commits are kept small beside it.
        slots = min(slots, max(capacity // 4, _LEAST_BYTES // step_bytes))
    for_lanes = min(LANE_STEPS * envs, _MOST_BYTES // step_bytes)
    return max(slots, for_lanes, 2 * envs, 4)
