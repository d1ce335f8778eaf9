"""Reading: a store, or a selection of its episodes."""

import copy
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block, Info
from diskreplay.errors import InvalidInput, InvalidType, NotEnoughData, OutOfRange, warn
from diskreplay.storage.codecs.settings import codecs_in_use
from diskreplay.storage.manifest import Field, Manifest
from diskreplay.store.conditions import as_conditions
from diskreplay.store.handle import Handle
from diskreplay.store.read.episode_columns import EpisodeColumns
from diskreplay.store.read.episode_info import read_infos
from diskreplay.store.read.scan import scan
from diskreplay.store.read.versions import fingerprint
from diskreplay.store.schema import NO_REWARD, REWARD, as_shown, keys_listed, keys_named
from diskreplay.store.selection import Selection
from diskreplay.store.stats import Summary, as_quantiles, measurable, statistics
from diskreplay.store.write.validate import as_segment
from diskreplay.tree import Key, nest, spelled_out

_FLAGS = (("terminated",), ("truncated",))
_NO_LIMIT = 1 << 62
_STATS_BYTES = 8 << 20


class View:
    """A read-only selection of episodes, in the order they began. Safe to share between threads.

    It shows its own handle's steps at once, and other processes' after `refresh`. It pickles as its path and its
    selection, after committing what is staged; the copy only reads.
    """

    def __init__(self, selection: Selection):
        self._selection = selection
        self._handle = selection.handle

    def __len__(self) -> int:
        """The number of steps."""
        return self._handle.read(self._selection.count_steps)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.path}: {len(self):,} steps>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._selection,)

    @property
    def path(self) -> Path:
        """Where the store is. For one at a URL this is a string: the URL, with no credentials in it."""
        return self._handle.backend.path

    @property
    def capacity(self) -> int | None:
        """The most online steps that the store keeps, or None."""
        return self._manifest().capacity

    @property
    def compress(self) -> bool:
        """Whether images are compressed as they are added."""
        return self._manifest().compress

    @property
    def codecs(self) -> str | dict[str, str] | None:
        """The `codecs` setting, for images as they are added. `describe` tells how each field is stored."""
        return copy.copy(self._manifest().codecs)

    @property
    def fields(self) -> dict[Key, Field]:
        """The dtype and shape of one step of each stored array, under its path: ("observation", "pixels").

        A text field has the dtype `object`.
        """
        return {key: as_shown(row) for key, row in self._manifest().fields.items()}

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the store's JSON attributes."""
        return copy.deepcopy(self._manifest().attrs)

    @property
    def num_episodes(self) -> int:
        """The number of episodes with a visible step."""
        return len(self._handle.read(self._selection.places))

    @property
    def episodes(self) -> EpisodeColumns:
        """The index as columns: "id", "length", "return", "end", "expert", "final", "first_step", and info."""
        return EpisodeColumns(self._selection)

    @property
    def expert(self) -> "View":
        """The demonstrations, now and later."""
        return View(self._selection.within(True))

    @property
    def online(self) -> "View":
        """Everything but the demonstrations, now and later."""
        return View(self._selection.within(False))

    def select(self, positions_or_mask: Any) -> "View":
        """Return a view of just these episodes, in the order given, each once. Evicted ones drop out of it.

        Args:
            positions_or_mask: A list of positions in this view, a slice, or a flag for each of its episodes.

        Example:
            ```python
            best = store.select(store.episodes["return"] >= 400)
            ```
        """
        return View(self._selection.listing(chosen_ids(self, positions_or_mask)))

    def select_ids(self, episode_ids: Any) -> "View":
        """Return a view of the episodes with these ids, in the order given. Those that are not here drop out."""
        ids = _without_repeats(self._handle.episode_ids(episode_ids).copy())
        if self._selection.ids is not None:
            ids = ids[np.isin(ids, self._selection.ids)]
        return View(self._selection.listing(ids))

    def where(self, /, **conditions: Any) -> "View":
        """Return a view of what meets all these conditions, now and later.

        A condition on episode info chooses whole episodes. One on a field chooses steps: those are what samplers
        draw and what `len` and `stats` count. Stacks, n-step sums and windows still read the steps around them, and
        the view's episodes are those with such a step. `blocks`, `export` and `delete` work on whole episodes, so they
        refuse a view that leaves out some of their steps.

        Args:
            conditions: Each names a key of episode info, a field with one value a step, a flag or `expert`, and
                gives the value or a list of values. An episode that lacks a key never matches. A name that the store
                does not have yet gives a warning, and matches nothing until it does.

        Raises:
            InvalidInput: A name is that of a field with several values a step.

        Example:
            ```python
            corrections = store.where(intervened=True)
            sampler = dr.Sampler(dr.Mix([(corrections, 1), (store, 1)]), 256)
            ```
        """
        own = self._selection
        if "expert" in conditions:
            own = own.within(as_segment(conditions.pop("expert")))
        selection = Selection(self._handle, own.segments, own.ids, own.conditions + as_conditions(conditions))
        unknown = [name for name in self._handle.read(selection.tests, refresh=True).unknown if name in conditions]
        if unknown and len(self.online):  # demonstrations may well lack what an actor will write
            warn(f"{self.path} has no field or episode info {unknown[0]!r} so far, so nothing matches. Check the name.")
        return View(selection)

    def episode(self, position: int, fields: Iterable[Key | str] | None = None) -> dict[str, Any]:
        """Read one episode.

        Args:
            position: Its position in this view. A negative one counts from the end.
            fields: Just these keys, such as "action" or "observation/state"; the rest is never read.

        Returns:
            T + 1 observations (T if the final one is unknown), and T rows of everything else, `terminated` and
            `truncated` included.

        Raises:
            OutOfRange: There is no episode at that position.
        """

        def read() -> tuple[list[Key], Block]:
            stored = self._manifest().fields
            keys = keys_listed(dict.fromkeys([*stored, REWARD, *_FLAGS]), fields)
            to_read = [key for key in keys if key in stored]
            return keys, next(scan(self._handle, self._place(position), to_read, _NO_LIMIT, check=False))

        keys, block = self._handle.read(read)
        data = {key: rows if block.final[0] else rows[: len(block)] for key, rows in block.data.items()}
        data.setdefault(REWARD, np.zeros(len(block), NO_REWARD.dtype))
        data.update(zip(_FLAGS, block.flags(), strict=True))
        return nest({key: data[key] for key in keys})

    def episode_info(self, position: int) -> Info:
        """Return the info of the episode at this position."""

        def read() -> Info:
            infos, which = read_infos(self._handle.index, self._place(position))
            return dict(infos[which[0]])

        return self._handle.read(read)

    def blocks(
        self,
        fields: Iterable[Key | str] | None = None,
        max_bytes: int = 16 << 20,
        *,
        encoded: bool = False,
        check: bool = True,
    ) -> Iterator[Block]:
        """Read the episodes as they are now, in order. An open one ends as cut.

        Args:
            fields: Just these fields.
            max_bytes: About how much a block may hold. A longer episode comes in several.
            encoded: Give JPEG and video fields as `Encoded`, whose bytes `add_block` stores unchanged. Frames
                that depend on trimmed or left-out ones are encoded again, without loss.
            check: Compare the steps with their checksums. A checksum covers all of a step's fields, so this reads
                those that are not asked for too.

        Raises:
            CorruptStore: Some steps fail their checksum.
            StorageError: Steps were evicted or deleted, or a field was edited, before the reading reached them.
        """
        if encoded or self._handle.rows.staged_edits:
            self._handle.share()

        def start() -> Iterator[Block]:
            self._selection.require_whole_episodes("a copy or an export")
            keys = keys_listed(self._manifest().fields, fields)
            places = self._selection.places()
            return scan(self._handle, places, keys, max_bytes, encoded=encoded, check=check and bool(keys))

        return self._handle.read(start, refresh=True)

    def stats(self, name: Key | str, quantiles: Any = None) -> dict[str, Any]:
        """Return the float64 "mean", "std" (of the population), "min" and "max" of a field, element by element.

        Each step counts once, so final observations do not. This reads the field through, in bounded memory. Like a
        sampler it picks up other processes' commits, and it leaves out steps that are evicted before it reaches them.

        An absent extra counts as zeros, and a NaN shows in its element. Where quantile `q` comes from a sample of `n`
        rows, its rank has a standard error of at most `sqrt(q * (1 - q) / n)`. For rows of 14 float32 values, `n` is at
        least 1.2 million, so the 1% quantile lies at a rank of 1% ± 0.009%.

        Args:
            name: A field. For a nested one, each statistic is nested the same way, without its text.
                "observation/pixels" is one array.
            quantiles: Numbers from 0 to 1. They add "quantiles", which has a row for each. These are exact for an
                array of up to 128 MiB, and otherwise come from a random sample of 64 to 128 MiB of its steps.

        Raises:
            NotEnoughData: The view has no steps.

        Example:
            ```python
            low, high = store.stats("action", quantiles=(0.01, 0.99))["quantiles"]
            ```
        """
        name = spelled_out(name)
        quantiles = as_quantiles(quantiles)
        return statistics(name, [(summarise(self, name, quantiles is not None), 1.0)], quantiles)

    def fingerprint(self) -> str:
        """Return a name for the data as it is now: equal strings mean equal steps, ids, info and attributes.

        Like a sampler it picks up other processes' commits. It reads the index and no steps. A copy has its source's,
        and a tag keeps the one that the store had. `compact` may change it. A view's also covers its selection.

        Raises:
            InvalidInput: A transaction is open.
        """
        handle = self._handle
        with handle.lock:
            if handle.writer and handle.writer.in_transaction:
                raise InvalidInput(f"{self.path} has no fingerprint inside a transaction. Ask before or after it.")
            handle.flush()
            return handle.read(lambda: fingerprint(handle.rows, self._selection.definition), refresh=True)

    def refresh(self) -> None:
        """Pick up what other processes have committed. Samplers do this by themselves, except at a URL."""
        self._handle.refresh(wait=True)
        for follower in self._handle.followers:
            follower.post_refresh()

    def _manifest(self) -> Manifest:
        return self._handle.read(lambda: self._handle.rows.manifest)

    def _chosen(self, positions_or_mask: Any, count: int) -> slice | np.ndarray:
        """Check the argument of `select`, and return it as an index into `count` episodes."""
        if isinstance(positions_or_mask, slice):
            return positions_or_mask
        wanted = np.atleast_1d(positions_or_mask)
        if isinstance(wanted, np.ma.MaskedArray):  # a missing label chooses nothing
            wanted = wanted.filled(False) if wanted.dtype == bool else wanted.compressed()
        if wanted.ndim > 1 or (wanted.size and wanted.dtype.kind not in "biu"):
            raise InvalidType(f"select got {wanted.dtype} {wanted.shape}. Give a list of positions, or a mask.")
        if wanted.dtype.kind != "b":
            return _without_repeats(self._positions(wanted.astype(np.int64), count))
        if len(wanted) != count:
            raise InvalidInput(f"the mask has {len(wanted)} entries for {count} episodes. Give one each.")
        if self._selection.is_stale(positions_or_mask):
            raise InvalidInput(
                f"episodes of {self.path} have come and gone since its columns were read, so the mask would choose "
                'others. Read them again or, while it is being recorded, read "id" with them and use select_ids.'
            )
        return wanted

    def _place(self, position: int) -> np.ndarray:
        """The place in the index of the episode at a position, as an array of one."""
        try:
            wanted = np.array([operator.index(position)])
        except TypeError:
            raise InvalidType(f"an episode's position is an integer, not {position!r}.") from None
        places = self._selection.places()
        return places[self._positions(wanted, len(places))]

    def _positions(self, wanted: np.ndarray, count: int) -> np.ndarray:
        outside = wanted[(wanted < -count) | (wanted >= count)]
        if len(outside):
            raise OutOfRange(f"{self.path} has no episode at position {outside[0]}: this view has {count}.")
        return wanted % max(count, 1)


def selection_of(view: View) -> Selection:
    """The episodes that a view stands for. This is for the package's own layers, and not for users."""
    return view._selection


def handle_of(view: View) -> Handle:
    """The open store behind a view. This is for the package's own layers, and not for users."""
    return view._handle


def chosen_ids(view: View, positions_or_mask: Any) -> np.ndarray:
    """The ids of the episodes that the argument of `select` stands for. This is for the package's own layers."""

    def choose() -> np.ndarray:
        places = view._selection.places()
        return view._handle.index.id[places[view._chosen(positions_or_mask, len(places))]]

    return view._handle.read(choose)


def summarise(view: View, name: str, keeps_rows: bool) -> dict[Key, Summary]:
    """Read a field of a view through for its statistics. This is for the package's own layers, and not for users."""
    handle = handle_of(view)
    selection = selection_of(view)
    if not handle.read(selection.count_steps, refresh=True):
        raise NotEnoughData(f"{view.path} has no steps here, so it has no statistics. Add some first.")
    fields = view.fields
    if name == "reward" and REWARD not in fields:
        zeros = Summary(keeps_rows)
        zeros.add(np.zeros(1))
        return {REWARD: zeros}
    keys = measurable(name, {key: fields[key].dtype for key in keys_named(fields, name)})

    tests = handle.read(selection.tests)
    read = list(dict.fromkeys(keys + [key for key, _ in tests.of_steps if key in fields]))
    summaries: dict[Key, Summary] = {}
    blocks = handle.read(lambda: scan(handle, selection.places(), read, _STATS_BYTES, is_live=True, check=False))
    for block in blocks:
        chosen = tests.steps_in(block) if tests.of_steps else slice(None)
        for key in keys:
            rows = block.data[key]
            if key[0] == "observation":
                rows = rows[block.observation_rows]
            rows = rows[chosen]
            if len(rows):
                summaries.setdefault(key, Summary(keeps_rows)).add(rows)
    return summaries or summarise(view, name, keeps_rows)  # a ring may have evicted them all meanwhile


def field_codecs(view: View) -> dict[Key, str]:
    """The codec of each field's newest rows. This is for the package's own layers; users have `describe`."""
    view._handle.share()
    return codecs_in_use(view._manifest())


def _without_repeats(numbers: np.ndarray) -> np.ndarray:
    """Keep the first of each number, in the order given."""
    if (np.diff(numbers) > 0).all():
        return numbers
    _, firsts = np.unique(numbers, return_index=True)
    return numbers[np.sort(firsts)]
