"""Pull one rank's episodes into a store of their own, which notes in an attribute how far it has got."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay.block import Block, End
from diskreplay.errors import AlreadyExists
from diskreplay.formats.dtypes import still_true
from diskreplay.integrations.remote import lineage
from diskreplay.integrations.remote.places import Local, Place, Remote, drafting
from diskreplay.progress import Progress
from diskreplay.storage import disk
from diskreplay.storage import records as r
from diskreplay.storage.descent import Marks, continues, marks_of
from diskreplay.storage.kinds import backend_class, backend_for
from diskreplay.storage.read.stored_commit import StoredCommit
from diskreplay.storage.remote.backend import RemoteStore
from diskreplay.store.lost_heads import with_evicted_steps
from diskreplay.store.read.scan import scan
from diskreplay.store.store import Store, open
from diskreplay.store.view import View, handle_of, selection_of

ATTRIBUTE = "shard"
BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class _State:
    """The value of the attribute."""

    of: list[Any]
    """The source's uid, this store's, the rank and the world."""
    done: dict[str, int] = field(default_factory=dict)
    """For each part of the source, how many of its runs are dealt with."""
    doing: Marks = field(default_factory=dict)
    """The marks of the commit that is being pulled, or was pulled last."""
    episode: int = -1
    """The id of the last episode that was pulled from that commit."""
    edits: list[list[Any]] = field(default_factory=list)
    """The source's last edit mark, if it has one."""

    def finished(self) -> "_State":
        return replace(self, done={part: stop for part, (_, stop, *_) in self.doing.items()})


class _Wanted(NamedTuple):
    """A range of steps from each of some episodes of the source, in the order of their ids."""

    ids: np.ndarray
    blocks: Iterator[Block]
    steps: int


def copy_share(origin: Place, commit: StoredCommit, target: Local, rank: int, world: int, progress: Progress) -> None:
    """A first pull is built beside the target and appears whole. Later ones append whole episodes."""
    with drafting(target.path) as draft:
        is_first = not target.path.exists() or (target.path.is_dir() and not any(target.path.iterdir()))
        path = draft if is_first else target.path
        state = None
        try:
            state = _saved_state(commit, Local(path), rank, world) if path.exists() else None
        except AlreadyExists:
            if not is_first:
                raise
            disk.remove(draft)

        # The source is opened after `commit` was read, so it has all of that commit that is not evicted.
        with _open_source(origin) as source, open(path, "a", **_settings(commit, path)) as store:
            last_edit = commit.manifest.edit_marks[-1:]
            pull = _Pull(origin, commit, source, store, progress)
            if state is None:
                state = _State([commit.manifest.uid, backend_for(path).read().uid, rank, world], edits=last_edit)
            else:
                state = pull.run(state)  # the rest of an interrupted one
            state = pull.run(replace(state, doing=marks_of(commit), episode=-1))
            store.update_attrs(still_true(commit.manifest.attrs, (), whole=False) | {ATTRIBUTE: asdict(state)})
            backend = handle_of(source).backend
            if isinstance(backend, RemoteStore):
                origin.count(backend.origin.bytes_fetched)
        if is_first:
            disk.replace(draft, target.path)
            disk.sync_path(target.path.parent)


def _open_source(origin: Place) -> Store:
    if isinstance(origin, Remote):
        return open(origin.address.full_url, cache_size=0, storage_options=origin.address.options)
    return open(origin.name)


def _settings(commit: StoredCommit, path: Path) -> dict[str, Any]:
    kind = backend_class(path)
    if not (kind.evicts and kind.has_codecs):
        return {}
    return {"capacity": commit.manifest.capacity, "compress": commit.manifest.compress}


def _saved_state(commit: StoredCommit, target: Local, rank: int, world: int) -> _State:
    """How far `target` is with this very share. Raise `AlreadyExists` if it is anything else."""
    old = lineage.existing(target)
    saved = old.manifest.attrs.get(ATTRIBUTE) if old else None
    if old is None or not isinstance(saved, dict):
        raise lineage.occupied(target)
    if saved.get("of") != [commit.manifest.uid, old.manifest.uid, rank, world]:
        raise AlreadyExists(
            f"{target} is not share {rank}/{world} of {commit.source}, and is not overwritten. Choose another name."
        )
    state = _State(**saved)
    if state.edits != commit.manifest.edit_marks[-1:]:
        raise AlreadyExists(
            f"{commit.source} has been edited since {target} was pulled, and a share cannot follow edits. "
            "Remove the share, or pull it to another name."
        )
    if False in continues(commit, state.doing).values():
        raise AlreadyExists(f"{target} has steps that {commit.source} lacks. Pull the share to another name.")
    return state


@dataclass
class _Pull:
    origin: Place
    commit: StoredCommit
    source: View
    store: Store
    progress: Progress

    def run(self, state: _State) -> _State:
        """Append what `state` has yet to do, committing it with the steps, and return it as it is then."""
        wanted = handle_of(self.source).read(lambda: self._wanted(state))
        episodes = 0
        steps = 0
        for block in wanted.blocks:
            with self.store.transaction():
                while True:
                    self._add(block)
                    steps += len(block)
                    if block.ends[-1] != End.OPEN:
                        break
                    block = next(wanted.blocks)  # a long episode comes in several
                episodes += len(block.ends)
                state = replace(state, episode=int(wanted.ids[episodes - 1]))
                lineage.check_unreplaced(self.commit)
                self.store.update_attrs({ATTRIBUTE: asdict(state)})
            self.progress(steps, wanted.steps)
        return state.finished()

    def _add(self, block: Block) -> None:
        self.store.add_block(block)
        if isinstance(self.origin, Local):
            self.origin.count(sum(rows.nbytes for rows in block.data.values()))

    def _wanted(self, state: _State) -> _Wanted:
        """Find the visible steps of this rank's that lie in the runs which `state` has yet to do."""
        handle = handle_of(self.source)
        rank, world = state.of[2:]
        places = selection_of(self.source).places()
        ids = handle.index.id[places]
        places = places[(ids % world == rank) & (ids > state.episode)]
        ids = handle.index.id[places]

        firsts = np.full(len(ids), np.iinfo(np.int64).max)
        stops = np.zeros(len(ids), np.int64)
        for number, part in handle.rows.manifest.parts.items():
            if str(number) not in state.doing:
                continue
            first_run = max(state.done.get(str(number), 0), part.start["runs"])
            runs = (number << r.RUN_BITS) + np.arange(first_run, state.doing[str(number)][1])
            records = handle.rows.records(runs)
            records = records[np.isin(records[:, r.EPISODE] + part.episode_offset, ids)]
            which = ids.searchsorted(records[:, r.EPISODE] + part.episode_offset)
            np.minimum.at(firsts, which, records[:, r.STEP])
            np.maximum.at(stops, which, records[:, r.STEP] + records[:, r.LENGTH])
        firsts = np.maximum(firsts, handle.index.first[places])
        stops = np.minimum(stops, handle.index.stop[places])

        has_steps = firsts < stops
        steps = firsts[has_steps], stops[has_steps]
        keys = list(handle.rows.manifest.fields)
        keeps_packets = handle_of(self.store).backend.has_codecs
        blocks = scan(handle, places[has_steps], keys, BLOCK_BYTES, encoded=keeps_packets, steps=steps)
        # The rest of an episode that an earlier pull cut lacks its first steps too.
        blocks = with_evicted_steps(blocks, (firsts - handle.index.origin[places])[has_steps])
        return _Wanted(ids[has_steps], blocks, int((stops - firsts)[has_steps].sum()))
