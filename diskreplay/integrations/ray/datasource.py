"""A store as a Ray Data dataset with a row for each step."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.block import Block, End, ranges
from diskreplay.errors import InvalidInput, InvalidType, NotEnoughData, StorageError
from diskreplay.integrations.ray.column_names import INFO, MARKS, column_of, next_of
from diskreplay.optional import require
from diskreplay.sampling import checks
from diskreplay.storage.url import is_url
from diskreplay.store.handle import reopen
from diskreplay.store.lost_heads import EVICTED_STEPS, with_lost_heads
from diskreplay.store.schema import keys_named
from diskreplay.store.selection import Selection
from diskreplay.store.store import open
from diskreplay.store.view import View, handle_of
from diskreplay.tree import Key, name_of

if TYPE_CHECKING:
    from ray import data
else:
    data = require("ray.data", "ray")
pa = require("pyarrow", "ray")

BLOCK_BYTES = 16 << 20
_MARK_BYTES = 20
"""What the columns in `MARKS` take in a row."""
_INFO_TYPES = {"str": str, "int": int, "float": float, "bool": bool}


def read_dataset(source: View | str, *, fields: list[str] | None = None, **options: Any) -> data.Dataset:
    """Return the episodes that a store or view has now as a lazy dataset, with a row for each step.

    A local store is read on this node, and later stages run on any. One at a URL is read on every node, each with the
    credentials in its own environment. If a ring evicts some of the steps before they are read, reading raises
    `StorageError`.

    A dict's entry is the column `observation/pixels`, and a tuple's `action[0]`. In a key, `/`, `[` and `%` are spelled
    `%2F`, `%5B` and `%25`. An `info/KEY` is null where an episode lacks the key. An episode that has lost its head to a
    ring has `info/evicted_steps`.

    Args:
        source: A store, a view or a URL. For a cache or other settings, give `dr.open(URL, ...)`.
        fields: The stored fields to read. None: all.
        **options: Passed to `ray.data.read_datasource`. Each read task takes half a CPU unless `num_cpus` is given.

    Returns:
        A dataset with the fields, `next_observation`, `terminated`, `truncated`, `episode`, `step`, `expert`,
        `info/KEY`, and `has_next`, which is false where the next observation is unknown and repeats the observation.

    Raises:
        NotEnoughData: The source has no steps.
        InvalidInput: A field is complex, or an extra has the name of one of the other columns.

    Example:
        ```python
        actions = read_dataset(dr.open("cartpole.zarr"), fields=["action"])
        ```
    """
    opened: Any = open(str(source), cache_size=0) if is_url(source) else source  # A scan reads each byte once.
    view = checks.instance("source", opened, View, "dr.open(path)")
    # Ray fuses stages that ask for the same resources, which would tie the next stage to this node as well.
    options = {"num_cpus": 0.5, **options}
    return data.read_datasource(_StoreDatasource(view, checks.names("fields", fields)), **options)


class _StoreDatasource(data.Datasource):
    """It holds no handle, since Ray pickles it on threads that a transaction would keep waiting."""

    def __init__(self, view: View, names: tuple[str, ...] | None):
        super().__init__()
        handle = handle_of(view)
        with handle.lock:  # No other thread may add between these reads.
            handle.refresh()
            self._ids = view.episodes["id"]
            self._lengths = view.episodes["length"]
            self._info_keys = dict(handle.rows.manifest.info_keys)
            if view.episodes.evicted_steps().any():
                self._info_keys.setdefault(EVICTED_STEPS, "int")
            fields = view.fields
            handle.share()
        if not len(self._ids):
            raise NotEnoughData(f"{view.path} has no steps here, so there is nothing to read. Add some first.")
        self._place = handle.whereabouts()
        self._is_remote = handle.backend.is_remote
        self._keys = list(fields) if names is None else [key for name in names for key in keys_named(fields, name)]
        self._row_bytes = _MARK_BYTES
        for key in self._keys:
            if fields[key].dtype.kind == "c":
                raise InvalidType(f"{name_of(key)} is complex, which Arrow cannot hold. Leave it out of `fields`.")
            if key[0] in MARKS:
                raise InvalidInput(f"the extra {key[0]} has the name of a dataset's column. Leave it out of `fields`.")
            self._row_bytes += fields[key].nbytes * (2 if key[0] == "observation" else 1)

    @property
    def supports_distributed_reads(self) -> bool:
        return self._is_remote

    def get_name(self) -> str:
        return "DiskReplay"

    def estimate_inmemory_data_size(self) -> int:
        return int(self._lengths.sum()) * self._row_bytes

    def get_read_tasks(self, parallelism: int, *unused: Any, **more: Any) -> list[Any]:
        """Deal whole episodes out to tasks, so that each has about as many steps."""
        starts = np.cumsum(self._lengths) - self._lengths
        task_numbers = starts * parallelism // self._lengths.sum()
        edges = np.flatnonzero(np.diff(task_numbers)) + 1
        tasks = []
        for ids, lengths in zip(np.split(self._ids, edges), np.split(self._lengths, edges), strict=True):
            steps = int(lengths.sum())
            metadata = data.block.BlockMetadata(
                num_rows=steps, size_bytes=steps * self._row_bytes, exec_stats=None, input_files=None
            )
            task = _Task(self._place, ids, lengths, self._keys, self._info_keys, BLOCK_BYTES)
            tasks.append(data.ReadTask(task.read_episodes, metadata))
        return tasks


@dataclass
class _Task:
    """Some episodes to read, with the lengths that they had when the dataset was made."""

    place: tuple[Any, ...]
    """Where the store is, as `reopen` takes it."""
    ids: np.ndarray
    lengths: np.ndarray
    keys: list[Key]
    info_keys: dict[str, str]
    max_bytes: int

    def read_episodes(self) -> Iterator[Any]:
        """Yield Arrow tables."""
        with closing(reopen(*self.place)) as handle:
            view = View(Selection(handle, frozenset({False, True}), self.ids))
            if view.num_episodes < len(self.ids) or (view.episodes["length"] < self.lengths).any():
                raise StorageError(
                    f"{view.path}: steps were evicted or deleted after the dataset was made. "
                    "Pause the writers, or select newer episodes."
                )
            # A block may begin inside the episode that the last one ended in.
            first_episode = 0
            first_step = 0
            for block in with_lost_heads(view, view.blocks(self.keys, self.max_bytes)):
                pieces = np.repeat(np.arange(len(block.lengths)), block.lengths)
                positions = first_episode + pieces
                first_steps = np.zeros_like(block.lengths)
                first_steps[0] = first_step
                steps = ranges(first_steps, block.lengths)
                table = self._table(block, self.ids[positions], steps, pieces)
                was_there = steps < self.lengths[positions]  # An open episode may have grown since.
                yield table if was_there.all() else table.filter(was_there)
                goes_on = block.ends[-1] == End.OPEN
                first_episode = positions[-1] if goes_on else positions[-1] + 1
                first_step = steps[-1] + 1 if goes_on else 0

    def _table(self, block: Block, episodes: np.ndarray, steps: np.ndarray, pieces: np.ndarray) -> Any:
        """`episodes`, `steps` and `pieces` give each row's episode id, step number and piece of the block."""
        columns = {"episode": episodes, "step": steps}
        observation_rows = block.observation_rows
        for key, values in block.data.items():
            if key[0] == "observation":
                columns[column_of(key)] = values[observation_rows]
                columns[column_of(next_of(key))] = values[observation_rows + 1]
            else:
                columns[column_of(key)] = values
        columns["terminated"], columns["truncated"] = block.flags()
        columns["has_next"] = np.ones(len(block), bool)
        columns["has_next"][np.cumsum(block.lengths) - 1] = block.final
        columns["expert"] = np.full(len(block), block.expert)
        table = data.block.BlockAccessor.batch_to_arrow_block(columns)
        infos = block.infos or [{}] * len(block.lengths)
        for name, kind in self.info_keys.items():
            cast = _INFO_TYPES[kind]
            given = [cast(info[name]) if name in info else None for info in infos]
            table = table.append_column(INFO + name, pa.array(given, pa.from_numpy_dtype(cast)).take(pieces))
        return table
